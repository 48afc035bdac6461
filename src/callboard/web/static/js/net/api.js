// Requests to the server. Addresses are relative, so the console works under any prefix.

import { parse } from "../ui/json.js";
import { t } from "../ui/language.js";
import { load, save } from "../ui/settings.js";
import { ApiError, errorOf } from "./errors.js";

/** Fires "unauthorized", "offline", "online" and "inbox". */
export const news = new EventTarget();
export const announce = (name) => news.dispatchEvent(new Event(name));

// The token lasts as long as the tab, and never enters an address or a cookie.
export const token = () => load("token", "sessionStorage");
export const keepToken = (secret) => save("token", secret, "sessionStorage");

export function withQuery(path, query = {}) {
  const given = Object.entries(query).filter(([, value]) => value != null && value !== "");
  return given.length ? `${path}?${new URLSearchParams(given)}` : path;
}

export const runPath = (id, rest = "") => `runs/${encodeURIComponent(id)}${rest}`;

export async function request(path, { headers, ...options } = {}) {
  let response;
  try {
    const authorization = token() ? { Authorization: `Bearer ${token()}` } : {};
    response = await fetch(`api/${path}`, {
      cache: "no-store",
      ...options,
      headers: { ...authorization, ...headers },
    });
  } catch (error) {
    if (error.name === "AbortError") throw error;
    announce("offline");
    throw new ApiError(t("The server cannot be reached."), 0);
  }
  announce("online");
  if (response.ok) return response;
  if (response.status === 401) announce("unauthorized");
  throw errorOf(response, await response.json().catch(() => ({})));
}

const json = async (response) => parse(await (await response).text());

export const get = (path, query, signal) => json(request(withQuery(path, query), { signal }));

export function post(path, body = {}, key = null) {
  const headers = { "Content-Type": "application/json", ...(key && { "Idempotency-Key": key }) };
  return json(request(path, { method: "POST", headers, body: JSON.stringify(body) }));
}

/** A `post` for one form: sending the same thing again after a lost reply counts once. */
export function poster() {
  let [last, key] = [null, null];
  return async (path, body) => {
    if (last !== JSON.stringify(body)) key = crypto.getRandomValues(new Uint32Array(4)).join("-");
    last = JSON.stringify(body);
    const reply = await post(path, body, key);
    last = null;
    return reply;
  };
}

export function encodeFile(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () =>
      resolve({ name: file.name, content: reader.result.split(",").slice(1).at(-1) ?? "" });
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}
