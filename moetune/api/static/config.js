// A config as one line, such as "up 64×128×64 stages=4 warps=8 tma=1 · down 64×256×64 stages=3 warps=8".

import { html } from "./elements.js";

const TILE_SIDE = /^block_(?:size_)?([mnk])$/i;
const MIN_GROUP = 2;

// Fields that share their first word, as those of one kernel do, are listed after that word.
function groups(config) {
  const fields = Object.entries(config);
  const firstWord = (name) => (TILE_SIDE.test(name) || name.startsWith("num_") ? "" : name.match(/^([^_]+)_./)?.[1] ?? "");
  const sharing = (word) => fields.filter(([name]) => firstWord(name) === word).length;
  return Map.groupBy(fields, ([name]) => (sharing(firstWord(name)) >= MIN_GROUP ? firstWord(name) : ""));
}

function groupText([word, fields]) {
  const named = fields.map(([name, value]) => [word ? name.slice(word.length + 1) : name, value]);
  const sides = [..."mnk"].map((side) => named.find(([name]) => name.match(TILE_SIDE)?.[1].toLowerCase() === side));
  const tile = sides.every(Boolean) ? sides : [];
  const others = named
    .filter((field) => !tile.includes(field) && field[1] !== 0 && field[1] !== false)
    .map(([name, value]) => `${name.toLowerCase().replace(/^num_|_size(?=_)/, "")}=${value}`);
  return [word, tile.map(([, size]) => size).join("×"), ...others].filter(Boolean).join(" ");
}

export const configText = (config) => [...groups(config)].map(groupText).join(" · ");

// The line leaves out what is zero, and shortens names; its tooltip has the config as it is stored.
export const configLine = (config) =>
  html("code", { class: "config", title: JSON.stringify(config) }, configText(config));
