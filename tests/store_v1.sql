-- A store of version 1, as written for the key `a`, with its expiry put off. Never change it.
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE items (
    place INTEGER PRIMARY KEY,
    record TEXT NOT NULL REFERENCES records ON DELETE CASCADE,
    id TEXT NOT NULL,
    is_output INTEGER NOT NULL,  -- Of a response. Its other items are all that it read.
    body TEXT NOT NULL
);
INSERT INTO "items" VALUES(1,'conv_b156386e81c94355b22030af1d9993a4','msg_4f1ad86c8e184e639f6e93676e45ca0f',0,'{"id": "msg_4f1ad86c8e184e639f6e93676e45ca0f", "type": "message", "status": "completed", "role": "user", "content": [{"type": "input_text", "text": "Hello."}]}');
INSERT INTO "items" VALUES(2,'resp_3a98ad676caf42b1bc121c68532dada9','msg_4f1ad86c8e184e639f6e93676e45ca0f',0,'{"id": "msg_4f1ad86c8e184e639f6e93676e45ca0f", "type": "message", "status": "completed", "role": "user", "content": [{"type": "input_text", "text": "Hello."}]}');
INSERT INTO "items" VALUES(3,'resp_3a98ad676caf42b1bc121c68532dada9','msg_35d669e381fd41628f58b6bb515b5f5d',0,'{"id": "msg_35d669e381fd41628f58b6bb515b5f5d", "type": "message", "status": "completed", "role": "user", "content": [{"type": "input_text", "text": "Weather?"}]}');
INSERT INTO "items" VALUES(4,'resp_3a98ad676caf42b1bc121c68532dada9','rs_3da329c8077b424fbab8dc2a9876f5a4',1,'{"id": "rs_3da329c8077b424fbab8dc2a9876f5a4", "type": "reasoning", "status": "completed", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]}');
INSERT INTO "items" VALUES(5,'resp_3a98ad676caf42b1bc121c68532dada9','msg_b92b3a5d06b143edabd62f0f7155af6c',1,'{"id": "msg_b92b3a5d06b143edabd62f0f7155af6c", "type": "message", "status": "completed", "role": "assistant", "content": [{"type": "output_text", "text": "So.", "annotations": [], "logprobs": []}]}');
INSERT INTO "items" VALUES(6,'resp_3a98ad676caf42b1bc121c68532dada9','fc_b566ebf8870b48c896f823fcc815c0cb',1,'{"id": "fc_b566ebf8870b48c896f823fcc815c0cb", "type": "function_call", "status": "completed", "call_id": "call_d1e47f06108b6bc73265f997", "arguments": "{\"city\": \"Oslo\"}", "name": "weather"}');
INSERT INTO "items" VALUES(7,'conv_b156386e81c94355b22030af1d9993a4','msg_35d669e381fd41628f58b6bb515b5f5d',0,'{"id": "msg_35d669e381fd41628f58b6bb515b5f5d", "type": "message", "status": "completed", "role": "user", "content": [{"type": "input_text", "text": "Weather?"}]}');
INSERT INTO "items" VALUES(8,'conv_b156386e81c94355b22030af1d9993a4','rs_3da329c8077b424fbab8dc2a9876f5a4',0,'{"id": "rs_3da329c8077b424fbab8dc2a9876f5a4", "type": "reasoning", "status": "completed", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]}');
INSERT INTO "items" VALUES(9,'conv_b156386e81c94355b22030af1d9993a4','msg_b92b3a5d06b143edabd62f0f7155af6c',0,'{"id": "msg_b92b3a5d06b143edabd62f0f7155af6c", "type": "message", "status": "completed", "role": "assistant", "content": [{"type": "output_text", "text": "So.", "annotations": [], "logprobs": []}]}');
INSERT INTO "items" VALUES(10,'conv_b156386e81c94355b22030af1d9993a4','fc_b566ebf8870b48c896f823fcc815c0cb',0,'{"id": "fc_b566ebf8870b48c896f823fcc815c0cb", "type": "function_call", "status": "completed", "call_id": "call_d1e47f06108b6bc73265f997", "arguments": "{\"city\": \"Oslo\"}", "name": "weather"}');
CREATE TABLE records (
    id TEXT PRIMARY KEY,
    owner TEXT NOT NULL,  -- The SHA-256 of the API key, or empty.
    expires REAL,
    body TEXT NOT NULL
);
INSERT INTO "records" VALUES('conv_b156386e81c94355b22030af1d9993a4','ca978112ca1bbdcafac231b39a23dc4da786eff8147c4e72b9807785afee48bb',NULL,'{"id": "conv_b156386e81c94355b22030af1d9993a4", "object": "conversation", "created_at": 1798284519, "metadata": {"topic": "\u00e9t\u00e9"}}');
INSERT INTO "records" VALUES('resp_3a98ad676caf42b1bc121c68532dada9','ca978112ca1bbdcafac231b39a23dc4da786eff8147c4e72b9807785afee48bb',32503680000.0,'{"id": "resp_3a98ad676caf42b1bc121c68532dada9", "object": "response", "created_at": 1798284519, "model": "m", "background": false, "instructions": null, "max_output_tokens": null, "metadata": {}, "parallel_tool_calls": true, "previous_response_id": null, "reasoning": {}, "store": true, "temperature": null, "text": {"format": {"type": "text"}}, "tool_choice": "auto", "tools": [{"type": "function", "name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}}], "top_p": null, "conversation": {"id": "conv_b156386e81c94355b22030af1d9993a4"}, "truncation": "disabled", "error": null, "incomplete_details": null, "usage": {"input_tokens": 126, "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0}, "output_tokens": 42, "output_tokens_details": {"reasoning_tokens": 7}, "total_tokens": 168}, "status": "completed", "output": [{"id": "rs_3da329c8077b424fbab8dc2a9876f5a4", "type": "reasoning", "status": "completed", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]}, {"id": "msg_b92b3a5d06b143edabd62f0f7155af6c", "type": "message", "status": "completed", "role": "assistant", "content": [{"type": "output_text", "text": "So.", "annotations": [], "logprobs": []}]}, {"id": "fc_b566ebf8870b48c896f823fcc815c0cb", "type": "function_call", "status": "completed", "call_id": "call_d1e47f06108b6bc73265f997", "arguments": "{\"city\": \"Oslo\"}", "name": "weather"}], "completed_at": 1798284519}');
CREATE INDEX records_by_expiry ON records (expires);
CREATE INDEX items_by_record ON items (record, place);
CREATE INDEX items_by_id ON items (id);
COMMIT;
