// Conversations in IndexedDB: a summary of each, for the list, and a record for each turn.
// Every function rejects if the browser blocks the database, and a write does if it is full.

const NAME = `tokenmill at ${location.pathname}`;

const otherTabs = new BroadcastChannel(NAME);
let connection;

export const onChangeElsewhere = (listener) => otherTabs.addEventListener("message", listener);

function connect() {
  return new Promise((resolve, reject) => {
    const request = indexedDB.open(NAME, 1);
    request.onupgradeneeded = () => {
      request.result.createObjectStore("summaries", { keyPath: "id" });
      request.result.createObjectStore("turns", { keyPath: ["conversation", "id"] });
    };
    request.onsuccess = () => {
      request.result.onclose = () => (connection = null); // The site's data was cleared.
      resolve(request.result);
    };
    request.onerror = () => reject(request.error);
  });
}

/** Resolves, once the transaction is complete, to the result of any request that `work` returns. */
async function transact(mode, work) {
  const transaction = (await (connection ??= connect())).transaction(["summaries", "turns"], mode);
  const request = work(transaction.objectStore("summaries"), transaction.objectStore("turns"));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request?.result);
    transaction.onabort = () => reject(transaction.error);
  });
}

async function publish(work) {
  await transact("readwrite", work);
  otherTabs.postMessage(null);
}

const turnsOf = (id) => IDBKeyRange.bound([id], [id, []]); // An array sorts after every string.

export const loadSummaries = () => transact("readonly", (summaries) => summaries.getAll());
export const loadTurns = (id) => transact("readonly", (_, turns) => turns.getAll(turnsOf(id)));

/** Saves a reply that still streams, without waking other tabs. */
export function saveProgress(summary, reply) {
  return transact("readwrite", (summaries, turns) => {
    summaries.put(summary);
    turns.put(reply);
  });
}

/** Saves the last turn, and any before it that a failed write or another tab has left missing. */
export function savePath(summary, path) {
  return publish((summaries, turns) => {
    summaries.put(summary);
    turns.put(path.at(-1));
    turns.getAllKeys(turnsOf(summary.id)).onsuccess = ({ target }) => {
      const saved = new Set(target.result.map(([, id]) => id));
      for (const turn of path) if (!saved.has(turn.id)) turns.put(turn);
    };
  });
}

/** The conversation goes too, if that leaves it with no turn from any tab. */
export function deleteTurns(id, doomed) {
  return publish((summaries, turns) => {
    for (const turn of doomed) turns.delete([id, turn.id]);
    turns.count(turnsOf(id)).onsuccess = ({ target }) => target.result || summaries.delete(id);
  });
}

export function deleteConversation(id) {
  return publish((summaries, turns) => {
    summaries.delete(id);
    turns.delete(turnsOf(id));
  });
}
