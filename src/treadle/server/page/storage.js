// What survives a reload. A browser may refuse storage or run out of it, and the page works on.

function store(area) {
  return {
    read(name, fallback) {
      try {
        return JSON.parse(window[area].getItem(`treadle.${name}`)) ?? fallback;
      } catch {
        return fallback;
      }
    },
    /** Returns whether there was room. */
    write(name, value) {
      try {
        window[area].setItem(`treadle.${name}`, JSON.stringify(value));
        return true;
      } catch {
        return false;
      }
    },
    remove(name) {
      window[area].removeItem(`treadle.${name}`);
    },
  };
}

export const lasting = store("localStorage");
export const perTab = store("sessionStorage");
