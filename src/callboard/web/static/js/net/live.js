// Keeping up with the server.

import { parse } from "../ui/json.js";
import { request, runPath, withQuery } from "./api.js";

const pause = (seconds) => new Promise((resolve) => setTimeout(resolve, seconds * 1000));

/** Repeats `action` while the page is visible, until `signal`. The next try makes up for a failed request. */
export async function every(seconds, signal, action) {
  for (await pause(seconds); !signal.aborted; await pause(seconds)) {
    try {
      if (!document.hidden) await action();
    } catch (error) {
      if (error.status === undefined && !signal.aborted) console.error(error);
    }
  }
}

/**
 * Hands over a run's events after `after`, and returns the run once it is at rest.
 * A lost connection is opened again at the last event seen. EventSource would do that, but cannot send a token.
 */
export async function follow(runId, after, signal, onEvent = () => {}) {
  for (let wait = 0.5; ; wait = Math.min(wait * 2, 5)) {
    try {
      const response = await request(withQuery(runPath(runId, "/stream"), { after }), { signal });
      for await (const { id, data } of frames(response.body)) {
        [after, wait] = [id ?? after, 0.5];
        if (!data) continue;
        const event = parse(data);
        if (event.kind === "result") return event.run;
        onEvent(event);
      }
    } catch (error) {
      if (signal.aborted || (error.status >= 400 && error.status < 500 && error.status !== 429)) throw error;
    }
    await pause(wait);
  }
}

async function* frames(body) {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let [rest, frame] = ["", {}];
  try {
    for (let chunk; !(chunk = await reader.read()).done; ) {
      const lines = (rest + chunk.value).split(/\r?\n/);
      rest = lines.pop();
      for (const line of lines) {
        if (line.startsWith("id:")) frame.id = line.slice(3).trim();
        else if (line.startsWith("data:")) frame.data = (frame.data ?? "") + line.slice(5);
        else if (!line) {
          yield frame;
          frame = {};
        }
      }
    }
  } finally {
    reader.cancel().catch(() => {});
  }
}
