"""Mail goes by SMTP if TICKETS_SMTP is set, and otherwise into a folder."""

import os
import re
import smtplib
import ssl
from email.message import EmailMessage
from email.utils import formatdate
from pathlib import Path
from urllib.parse import unquote, urlsplit

from callboard import CallboardError, Context

_ADDRESS = re.compile(r"[A-Za-z0-9._%+'-]+@[A-Za-z0-9.-]+")  # one address, and nothing after it
_PORTS = {"smtp": 25, "smtp+starttls": 587, "smtps": 465}


def staff(name: str) -> str:
    return f"{name}@{os.environ.get('TICKETS_DOMAIN', 'example.com')}"


def send_mail(ctx: Context, to: str, subject: str, text: str) -> str:
    """Mail for a customer without a usable address goes to the desk, for someone to pass on."""
    mail = EmailMessage()
    mail["From"] = staff("support")
    mail["To"] = to = to.strip() if _ADDRESS.fullmatch(to.strip()) else staff("support")
    mail["Subject"] = f"[{ctx.run_id}] {subject}"
    mail["Date"] = formatdate(localtime=True)
    mail["Message-ID"] = f"<{staff(ctx.idempotency_key)}>"  # the same if it is ever sent again
    server = os.environ.get("TICKETS_SMTP")
    mail.set_content(text, cte="quoted-printable" if server else None)
    if server:
        _deliver(mail, server)
        return f"Mailed to {to}."
    path = Path(os.environ.get("TICKETS_OUTBOX", ".callboard/outbox"), f"{ctx.idempotency_key[:12]}.eml")
    for folder in reversed(path.parents):
        if not folder.exists():
            folder.mkdir(0o700, exist_ok=True)
    path.touch(0o600)  # for no other user of this machine
    path.write_bytes(mail.as_bytes())
    return f"Mail for {to} is in {path}."


def _deliver(mail: EmailMessage, server: str) -> None:
    url = urlsplit(server)
    try:
        host, port = url.hostname or "", url.port or _PORTS[url.scheme]
    except (KeyError, ValueError):
        host = ""  # the error must not quote the setting, which may hold a password
    if not host or url.scheme not in _PORTS:
        raise CallboardError(
            "TICKETS_SMTP must begin smtps://, smtp+starttls:// or smtp://, and name a host."
        )
    if url.username and url.scheme == "smtp":
        raise CallboardError(
            "smtp:// would send the password in the clear. Use smtps:// or smtp+starttls://."
        )
    with (
        smtplib.SMTP_SSL(host, port, timeout=30, context=ssl.create_default_context())
        if url.scheme == "smtps"
        else smtplib.SMTP(host, port, timeout=30)
    ) as smtp:
        if url.scheme == "smtp+starttls":
            smtp.starttls(context=ssl.create_default_context())
        if url.username:
            smtp.login(unquote(url.username), unquote(url.password or ""))
        smtp.send_message(mail)
