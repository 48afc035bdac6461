"""What the procedure does. Each action takes the ticket's fields by parameter name."""

import re

from callboard import Context

from .mail import send_mail, staff


def request_more_info(user_id: str, description: str, ctx: Context, email: str = "") -> str:
    missing = ["your user id, such as u-1042"] * (not re.fullmatch(r"[\w.@-]+", user_id))
    missing += ["a description of at least 20 characters"] * (len(description.strip()) < 20)
    text = f"Please send us {' and '.join(missing)}."
    return f"{text} {send_mail(ctx, email, 'We need more details', text)}"


def assign_team(queue: str, category: str, user_id: str, description: str, ctx: Context) -> str:
    text = f"From user {user_id}, classified as {category}:\n\n{description}"
    return send_mail(ctx, staff(queue), f"A ticket for the {queue} queue", text)


def remind_lead(queue: str, description: str, ctx: Context) -> str:
    text = f"Nobody in the {queue} queue has responded to this ticket:\n\n{description}"
    return send_mail(ctx, staff("lead"), "A ticket has had no response", text)


def report_overdue(queue: str, description: str, ctx: Context) -> str:
    text = f"This ticket is still open at the deadline of the {queue} queue:\n\n{description}"
    return send_mail(ctx, staff(queue), "A ticket is overdue", text)


def send_survey(
    ctx: Context, email: str = "", note: str = "", responded: bool = False, notes_apart: bool = False
) -> str:
    """A field stays until it is set again, so only `resolved` sets `note`, which is for the customer."""
    is_unsure = bool(note) and responded and not notes_apart  # under an earlier flow, it may be the staff's
    text = "Your ticket is resolved. Please confirm it and rate us from 1 to 5, or it closes in 72 hours."
    sent = send_mail(ctx, email, "How did we do?", text if is_unsure else f"{note}\n\n{text}".strip())
    return sent + " The note was left out, since it may be a staff note." * is_unsure
