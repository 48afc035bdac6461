"""Real PDFs for tests."""

import io

import pypdf
from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject


def _named(**values):
    return DictionaryObject(
        {NameObject(f"/{k}"): NameObject(f"/{v}") if isinstance(v, str) else v for k, v in values.items()}
    )


def pdf(*pages, password=None, repeat=1):
    """One line on each page, in the encoding that Chinese PDFs commonly use."""
    writer = pypdf.PdfWriter()
    font = _named(Type="Font", Subtype="Type0", BaseFont="STSong-Light", Encoding="UniGB-UCS2-H")
    font[NameObject("/DescendantFonts")] = pypdf.generic.ArrayObject([_named(Subtype="CIDFontType0")])
    for text in pages:
        page, content = writer.add_blank_page(600, 800), DecodedStreamObject()
        content.set_data(
            f"BT /F 12 Tf 50 700 Td <{text.encode('utf-16-be').hex()}> Tj ET\n".encode() * repeat
        )
        page[NameObject("/Resources")] = _named(Font=_named(F=font))
        page.replace_contents(content.flate_encode())
    if password is not None:
        writer.encrypt(password, "owner", algorithm="AES-128")
    writer.write(file := io.BytesIO())
    return file.getvalue()
