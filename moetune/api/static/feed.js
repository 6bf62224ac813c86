// One of the service's views, and the parts of the page that show it.
// Those parts never show the answer to another question than the one now asked.

import { query } from "./address.js";
import { byId, note } from "./elements.js";

const TIMEOUT_S = 8;

// The service's own words for a request that it will not answer, such as a bad filter.
class Refusal extends Error {}

export async function ask(url, timeoutS = TIMEOUT_S, cancelled = new AbortController().signal) {
  const signal = AbortSignal.any([cancelled, AbortSignal.timeout(timeoutS * 1000)]);
  let response, body;
  try {
    response = await fetch(url, { signal });
    body = await response.blob();
  } catch {
    throw new Error(signal.aborted
      ? `The service has not answered in ${timeoutS} s.`
      : "The service cannot be reached.");
  }
  if (response.ok) return body;
  const detail = body.type === "application/json" ? JSON.parse(await body.text()).detail : response.statusText;
  throw response.status < 500 ? new Refusal(detail) : new Error(`The service answered ${response.status}: ${detail}`);
}

export class Feed {
  view = null; // the answer to the present question, once there is one
  trouble = null; // why the service gave none the last time
  answeredAt = null;
  #isIdle = true;
  #url = null;
  #text = null;
  #request = null;

  // `changed` is called whenever `view` or `trouble` has.
  constructor(path, partIds, changed) {
    Object.assign(this, { path, parts: partIds.map(byId), changed });
  }

  // With null for `parameters` there is nothing to ask, and the parts say `instead`.
  follow(parameters, instead) {
    const url = parameters ? `${this.path}?${query(parameters)}` : instead;
    if (url === this.#url) return;
    this.#request?.abort();
    this.#url = url;
    this.#request = this.#text = this.view = this.trouble = null;
    this.#isIdle = !parameters;
    this.#say(parameters ? "Loading…" : instead);
    this.refresh();
  }

  async refresh() {
    if (this.#isIdle || this.#request) return;
    const request = (this.#request = new AbortController());
    const answer = await ask(this.#url, TIMEOUT_S, request.signal).then((body) => body.text()).catch((error) => error);
    if (request.signal.aborted) return;
    this.#request = null;
    if (answer instanceof Error) this.#fail(answer);
    else this.#take(answer);
  }

  #take(text) {
    this.answeredAt = Date.now() / 1000;
    if (text === this.#text && !this.trouble) return;
    this.#text = text;
    this.view = JSON.parse(text);
    this.trouble = null;
    this.#release();
    this.changed();
  }

  #fail(error) {
    this.trouble = error instanceof Refusal ? null : error.message;
    if (error instanceof Refusal) this.#text = this.view = null;
    if (!this.view) this.#say(error.message);
    this.changed();
  }

  // While it waits, a part keeps its height, or the page would jump at every choice.
  #say(text) {
    for (const part of this.parts) part.style.minHeight = `${part.offsetHeight}px`;
    for (const part of this.parts) part.replaceChildren(...(part.dataset.quiet ? [] : [note(text)]));
    if (!text.endsWith("…")) this.#release(); // no answer is on its way
  }

  #release() {
    for (const part of this.parts) part.style.minHeight = "";
  }
}
