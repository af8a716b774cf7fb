// Small values that outlive a reload. The browser may block either store, or have no room in it.

function storage(kind) {
  const key = (name) => `${name} for ${location.pathname}`; // A proxy may serve several pages.
  return {
    get(name) {
      try {
        return JSON.parse(window[kind].getItem(key(name)));
      } catch {
        return null;
      }
    },
    /** Null removes the value. Returns false if it could not be kept. */
    set(name, value) {
      try {
        window[kind].removeItem(key(name));
        if (value !== null) window[kind].setItem(key(name), JSON.stringify(value));
        return true;
      } catch {
        return false;
      }
    },
  };
}

export const tabStorage = storage("sessionStorage");
const sharedStorage = storage("localStorage");

/** Each tab has its own settings, and starts with those that were last chosen in any. */
export function loadSetting(name, fallback) {
  const value = tabStorage.get(name) ?? sharedStorage.get(name) ?? fallback;
  tabStorage.set(name, value);
  return value;
}

export function saveSetting(name, value) {
  tabStorage.set(name, value);
  sharedStorage.set(name, value);
}
