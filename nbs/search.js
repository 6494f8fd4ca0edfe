// Ranks the entries of tools/search_index.py for Quarto's search box. Quarto's own ranking takes a
// query as one string, so it finds "slide folder" only where those words stand side by side.

const siteSearch = (() => {
  const SMALL_WORDS = new Set(
    "a an and are can do does for from how i in is it my of on or the to what which with".split(" "),
  );
  // What readers type, and the word that these pages use for it.
  const SYNONYMS = {
    argument: "parameter", hyperparameter: "parameter", param: "parameter", setup: "install",
    directory: "folder", wsi: "slide", limitation: "limit", license: "licence", cli: "command",
    persist: "save", pickle: "save", quickstart: "first", multiclass: "classes", multiple: "several",
    heatmap: "heat",
  };
  // What a match is worth in each field, as a factor for a public name, and if it is a guess.
  const [HEADING, TITLE, ABOUT, API_NAME, WHOLE_NAME, GUESSED] = [1.5, 1, 0.7, 3, 5, 0.6];
  const [SATURATION, USUAL_LENGTH, RARE, LONG, PER_PAGE, SNIPPET] = [1.5, 120, 3, 5, 3, 220];

  const stem = (word) =>
    (Object.hasOwn(SYNONYMS, word.replace(/s$/, "")) ? SYNONYMS[word.replace(/s$/, "")] : word)
      .replace(/(?<=..)our/, "or")
      .replace(/(?<=...)iz/, "is")
      .replace(/(?<=...)(abilit(y|ies)|able|ations?|ings?|ed|es|(?<!s)s)$/, "")
      .replace(/(?<=...)(e|y|i)$/, "");
  const words = (text) =>
    (text.toLowerCase().match(/[\p{L}\p{N}]+/gu) ?? []).filter((word) => !SMALL_WORDS.has(word));
  const stems = (text = "") => words(text).map(stem);

  function prepare(entries) {
    const postings = new Map(); // from a stem to the strength with which each entry holds it
    entries.forEach((entry) => {
      const strengths = new Map();
      const add = (term, strength) => strengths.set(term, (strengths.get(term) ?? 0) + strength);
      const body = stems(entry.text);
      body.forEach((term) => add(term, 1));
      const damping = SATURATION * (0.5 + (0.5 * body.length) / USUAL_LENGTH); // as in BM25
      strengths.forEach((count, term) => strengths.set(term, count / (count + damping)));
      const fields = entry.section
        ? [[entry.section, HEADING], [entry.title, TITLE / 2]]
        : [[entry.title, HEADING + TITLE], [entry.about, ABOUT], [entry.crumbs[0], ABOUT]];
      for (const [text, strength] of fields) {
        const terms = new Set(stems(text));
        terms.forEach((term) => add(term, strength / terms.size ** 0.3));
      }
      strengths.forEach((strength, term) => {
        if (!postings.has(term)) postings.set(term, new Map());
        postings.get(term).set(entry, strength);
      });
    });
    const everything = entries.map((entry) => `${entry.title} ${entry.section} ${entry.text}`);
    return { postings, vocabulary: new Set(words(everything.join(" "))), size: entries.length };
  }

  // Whether one letter added, dropped or changed, or two swapped, turns the one into the other.
  function isSlip(first, second) {
    let same = 0;
    while (same < first.length && first[same] === second[same]) same++;
    const [a, b] = [first.slice(same), second.slice(same)];
    const swapped = a.length > 1 && a[1] + a[0] + a.slice(2) === b;
    return swapped || a.slice(1) === b.slice(1) || a.slice(1) === b || a === b.slice(1);
  }

  // A rare last word may be unfinished, and a long word that no page has may be misspelt.
  function matches(index, word, isLast) {
    const found = new Map(index.postings.get(stem(word)));
    const mayGoOn = isLast && found.size < RARE;
    const maySlip = !found.size && word.length >= LONG;
    for (const known of mayGoOn || maySlip ? index.vocabulary : []) {
      if ((mayGoOn && known.startsWith(word)) || (maySlip && isSlip(word, known))) {
        index.postings.get(stem(known))?.forEach((strength, entry) =>
          found.set(entry, Math.max(found.get(entry) ?? 0, GUESSED * strength)),
        );
      }
    }
    return found;
  }

  function rank(index, query) {
    const asked = words(query);
    const tallies = new Map();
    asked.forEach((word, place) => {
      const found = matches(index, word, place === asked.length - 1);
      const rarity = Math.log(1 + index.size / found.size);
      found.forEach((strength, entry) => {
        const [sum, count] = tallies.get(entry) ?? [0, 0];
        tallies.set(entry, [sum + rarity * strength, count + 1]);
      });
    });
    const typed = query.toLowerCase().match(/\w+/g) ?? [];
    const scored = [...tallies].map(([entry, [sum, count]]) => {
      let score = sum * entry.weight * (count / asked.length) ** 2;
      if (entry.api && typed.includes(entry.section.toLowerCase())) {
        // A name such as `load` or `Audit` is a plain word too, unless it is all that was typed.
        const isCoined = /.[A-Z_]/.test(entry.section);
        if (query.trim() === entry.section || (isCoined && typed.length === 1)) score *= WHOLE_NAME;
        else if (isCoined) score *= API_NAME;
      }
      return { entry, score };
    });
    const shown = new Map();
    return scored
      .sort((first, second) => second.score - first.score)
      .map(({ entry }) => entry)
      .filter((entry) => {
        const page = entry.href.split("#")[0];
        const before = shown.get(page) ?? 0;
        shown.set(page, before + 1);
        // Quarto would move the top of a page above its better sections.
        return before === 0 || (before < PER_PAGE && entry.section !== "");
      });
  }

  function snippet(text, query) {
    const wanted = new Set(stems(query));
    const parts = text.split(/([\p{L}\p{N}]+)/u);
    const isWanted = (part) => wanted.has(stem(part.toLowerCase()));
    const start = Math.max(0, parts.findIndex(isWanted) - 12);
    let [html, length] = [start ? "… " : "", 0];
    for (const part of parts.slice(start)) {
      if ((length += part.length) > SNIPPET) return `${html} …`;
      const safe = part.replaceAll("&", "&amp;").replaceAll("<", "&lt;");
      html += isWanted(part) ? `<mark class="search-match">${safe}</mark>` : safe;
    }
    return html;
  }

  return { prepare, rank, snippet };
})();

// Quarto's box calls these two functions of its own.
if (window.fuseSearch && location.protocol !== "file:") {
  let index;
  window.readSearchData = () =>
    (index ??= fetch(offsetURL("search.json")).then((reply) => reply.json()).then(siteSearch.prepare));
  window.fuseSearch = (query, prepared, options) =>
    siteSearch.rank(prepared, query).slice(0, options.limit).map((entry) => ({
      ...entry,
      href: entry.href.replace(".html", `.html?q=${encodeURIComponent(query)}`),
      text: siteSearch.snippet(entry.text, query),
    }));
}
