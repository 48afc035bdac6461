"""The text of a PDF. It is extracted in a process of its own, since a small file can take hours to parse."""

import contextlib
import io
import json
import logging
import subprocess
import sys
import unicodedata

_MEMORY = 2 << 30


def pdf_pages(data: bytes, seconds: float = 60) -> list[str]:
    """Raises ValueError, saying why, for a file that gives no text."""
    try:
        done = subprocess.run(
            [sys.executable, "-P", __file__, str(seconds)], input=data, capture_output=True, timeout=seconds
        )
    except subprocess.TimeoutExpired:
        raise ValueError(f"extracting its text took more than {seconds:.3g} s") from None
    if done.returncode:
        why = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ValueError(why or "extracting its text failed")
    pages: list[str] = json.loads(done.stdout)
    if not any(pages):
        raise ValueError("it is a PDF without text, perhaps a scan. Put it through OCR first")
    return pages


def _plain(text: str) -> str:
    """Typesetters write "fi" as one ligature, and some Chinese characters as radicals that look the same."""
    return "".join(
        unicodedata.normalize("NFKC", c) if "\ufb00" <= c <= "\ufb06" or "\u2e80" <= c <= "\u2fdf" else c
        for c in text.replace("\0", "").encode(errors="replace").decode().strip()
    )


def _main() -> None:
    with contextlib.suppress(ImportError, ValueError, OSError):  # not every system has these limits
        import resource

        resource.setrlimit(resource.RLIMIT_CPU, (int(float(sys.argv[1])) + 2,) * 2)  # should the parent die
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY, _MEMORY))
    import pypdf

    logging.disable()
    try:
        reader = pypdf.PdfReader(io.BytesIO(sys.stdin.buffer.read()))
        json.dump([_plain(page.extract_text()) for page in reader.pages], sys.stdout)
    except pypdf.errors.FileNotDecryptedError:
        sys.exit("it is a PDF that needs a password")
    except Exception as error:
        sys.exit(f"it is a damaged PDF ({ascii(error)[:200]})")


if __name__ == "__main__":
    _main()
