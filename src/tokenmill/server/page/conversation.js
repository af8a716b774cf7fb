// A conversation is a tree of turns, of which the path to one leaf is shown. An edit, a retry or
// another tab's message adds a branch. Only the tab that made a turn changes it, so none is lost.

import { chatChunks } from "./api.js";
import * as database from "./database.js";
import { tabStorage } from "./storage.js";
import { addChunk, asMessages, isEmpty, newReply } from "./turns.js";

const SAVE_EVERY_MS = 500;
const TITLE_LENGTH = 100;

// randomUUID is missing on plain HTTP from another machine.
const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);
const byTime = (one, other) => one.time - other.time;

/** It sends "change" when its turns or its state change, and "chunk" as a reply grows. */
export class Conversation extends EventTarget {
  #turns = new Map();
  #controller = null;
  leaf = null;
  streaming = null; // The reply that this tab is receiving.
  saveFailed = false;

  constructor(id = newId()) {
    super();
    this.id = id;
  }

  get summary() {
    const named = this.path().find((turn) => turn.text);
    const title = named?.text.slice(0, TITLE_LENGTH) ?? "Image";
    return { id: this.id, title, time: this.#newest()?.time };
  }

  parent(turn) {
    return this.#turns.get(turn.parent);
  }

  children(id) {
    return [...this.#turns.values()].filter((turn) => turn.parent === id).sort(byTime);
  }

  path(last = this.leaf) {
    const turns = [];
    for (let turn = last; turn; turn = this.parent(turn)) turns.unshift(turn);
    return turns;
  }

  /** The request that a reply answers. The only message in its settings is the system prompt. */
  request(reply) {
    const history = this.path(this.parent(reply) ?? null).flatMap(asMessages);
    return { ...reply.settings, messages: [...reply.settings.messages, ...history] };
  }

  /** Shows a turn, and the newest of what follows it. */
  select(turn) {
    for (let next = turn; next; next = this.children(next.id).at(-1)) this.leaf = next;
    this.#tell("change");
  }

  /** Reads the saved turns, which other tabs may have added to. */
  async load(leafId = this.leaf?.id) {
    const [before, saved] = [this.leaf, await database.loadTurns(this.id).catch(() => [])];
    if (this.streaming || this.leaf !== before) return;
    for (const turn of saved) {
      const known = this.#turns.get(turn.id);
      if (!known || known.unfinished) this.#turns.set(turn.id, turn);
    }
    const stashed = this.#takeStash();
    if (this.#turns.get(stashed?.id)?.unfinished) {
      this.#turns.set(stashed.id, stashed);
      this.#saveProgress(stashed);
    }
    this.select(this.#turns.get(leafId) ?? this.#newest());
  }

  /**
   * Streams a reply after the turn `parent`, and after a new `prompt` if there is one. If it fails
   * with nothing to show, and `mayUndo()`, the conversation is left as it was and the error thrown.
   */
  async send({ parent, prompt, settings, mayUndo }) {
    const before = this.leaf;
    const asked = prompt && this.#add(prompt, parent);
    const reply = this.#add(newReply(settings), asked ?? parent);
    const error = await this.#stream(reply);
    if (!this.#turns.has(reply.id)) return; // It was deleted meanwhile.
    if (error && isEmpty(reply) && mayUndo()) {
      this.#undo(asked ? [asked, reply] : [reply], before);
      throw error;
    }
    reply.error = error?.message;
    this.#save(reply);
    this.#tell("change");
  }

  stop() {
    this.#controller?.abort();
  }

  /** For a page that is closing. It cannot finish a write to the database, so `load` does that. */
  stashReply() {
    if (this.streaming) tabStorage.set(`reply in ${this.id}`, this.streaming);
  }

  async delete() {
    this.stop();
    this.#takeStash();
    this.#turns.clear();
    this.leaf = this.streaming = null;
    this.saveFailed = false;
    await database.deleteConversation(this.id).catch(() => {});
    this.#tell("change");
  }

  #newest() {
    return [...this.#turns.values()].sort(byTime).at(-1);
  }

  #add(fields, parent) {
    const turn = {
      ...fields,
      conversation: this.id,
      id: newId(),
      parent: parent?.id,
      time: Date.now(),
    };
    this.#turns.set(turn.id, turn);
    return turn;
  }

  /** Resolves to the error that ended the stream, if one did. */
  async #stream(reply) {
    const { signal } = (this.#controller = new AbortController());
    const saver = setInterval(() => this.#saveProgress(reply), SAVE_EVERY_MS);
    this.leaf = this.streaming = reply;
    this.#save(reply);
    this.#tell("change");
    try {
      for await (const chunk of chatChunks(this.request(reply), signal)) {
        addChunk(reply, chunk);
        this.#tell("chunk");
      }
    } catch (error) {
      if (!signal.aborted) return error;
      reply.finish ??= "stopped";
    } finally {
      clearInterval(saver);
      reply.unfinished = false;
      this.streaming = null;
    }
  }

  async #undo(turns, leaf) {
    for (const turn of turns) this.#turns.delete(turn.id);
    this.leaf = leaf;
    this.saveFailed &&= this.#turns.size > 0;
    this.#tell("change");
    await database.deleteTurns(this.id, turns).catch(() => {});
    this.#tell("change");
  }

  #takeStash() {
    const reply = tabStorage.get(`reply in ${this.id}`);
    tabStorage.set(`reply in ${this.id}`, null);
    return reply;
  }

  /** A failure is reported when the whole reply is saved. */
  #saveProgress(reply) {
    if (this.#turns.has(reply.id)) database.saveProgress(this.summary, reply).catch(() => {});
  }

  async #save(reply) {
    const saving = database.savePath(this.summary, this.path(reply));
    const failed = await saving.then(() => false).catch(() => true);
    this.saveFailed = failed && this.#turns.size > 0;
    this.#tell("change");
  }

  #tell(name) {
    this.dispatchEvent(new Event(name));
  }
}
