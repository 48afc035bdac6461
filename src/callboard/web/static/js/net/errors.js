// The API's errors in the reader's language. Each has a code, and its English is for developers.

import { t } from "../ui/language.js";

export class ApiError extends Error {
  /** A status of 0 means that no reply came. `detail` is what only the server can say, in its own words. */
  constructor(message, status, code = null, detail = null) {
    super(message);
    Object.assign(this, { status, code, detail });
  }
}

const VAGUE = ["refused", "forbidden", "not_found", "conflict", "bad_request"];

export function errorOf({ status }, { error, code, detail }) {
  const words = {
    refused: t("The server refused this."),
    unauthorized: t("That token was not accepted."),
    forbidden: t("You are not allowed to do this."),
    not_found: t("This does not exist, or has been deleted."),
    conflict: t("This has changed since you saw it. Look again."),
    too_large: t("This is too large to send."),
    bad_request: t("The server could not read this."),
    rate_limited: t("That was too many requests. Wait a moment, and try again."),
    store_unavailable: t("The server cannot reach its records just now. Try again shortly."),
    no_session: t("This conversation is no longer there. Begin a new one."),
    stale_question: t("That question is no longer open, so your answer was not taken."),
    bad_input: t("This was not accepted, and nothing was started."),
    bad_file: t("A file could not be attached."),
    bad_answer: t("That answer does not fit, so it was not recorded. The request is still open."),
    bad_edit: t("That edit would not work, so nothing was started."),
    bad_event: t("The case did not take this event."),
    counts_once: t("One person counts once, and already has a part in this vote."),
    request_closed: t("This request was already answered or withdrawn."),
    not_assignee: t("This request is for someone else to answer."),
    not_retryable: t("This cannot be tried again. Send a new message."),
    run_ended: t("This run has ended, so it cannot go on."),
  }[code];
  const message = words ?? t("The server replied with status {status}.", { status });
  return new ApiError(message, status, code, detail ?? (!words || VAGUE.includes(code) ? error : null));
}
