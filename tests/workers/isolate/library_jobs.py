"""Ordinary uses of real libraries. As a program, it imports the one that it is given, and prints the results."""

import datetime
import importlib
import io
import sys
from pathlib import Path

import numpy as np


def with_yaml(yaml, path):
    data = {"day": datetime.date(2024, 1, 2), "items": [1, 2.5, None, {"é": b"x"}]}
    with open(path, "w") as file:
        yaml.safe_dump_all([data, 2], file)
    yield path.read_text()
    yield list(yaml.load_all(path.read_text(), Loader=yaml.CSafeLoader))
    with open(path, "w+") as file:
        yaml.dump(data, file, Dumper=yaml.SafeDumper)
        file.seek(0)
        yield yaml.safe_load(file)
    try:
        yaml.safe_load("a: [1\nb: 2")
    except yaml.YAMLError as error:
        yield str(error), type(error) is yaml.parser.ParserError, error.problem_mark.line


def with_markdown(markdown, path):
    text = "# Title\n\n| a |\n|---|\n| *b* |\n\n```\ncode\n```\n"
    yield markdown.markdown(text, extensions=["tables", "fenced_code"])
    converter = markdown.Markdown(extensions=[markdown.extensions.toc.TocExtension(permalink=True)])
    yield converter.convert(text), converter.toc, converter.reset() is converter


def with_pillow(pil, path):
    image = pil.Image.new("RGB", (8, 6), "red")
    pil.ImageDraw.Draw(image).line((0, 0, 7, 5), fill="blue")
    saved = io.BytesIO()
    image.resize((4, 3), pil.Image.Resampling.LANCZOS).save(saved, "PNG")
    with open(path, "wb") as file:
        image.save(file, "JPEG")
    with pil.Image.open(io.BytesIO(saved.getvalue())) as small:
        yield small.size, small.format, small.load()[1, 1], np.asarray(small).tolist(), small == small.copy()
        yield small.convert("L").point(lambda level: 255 - level).tobytes(), path.read_bytes()
    yield pil.Image.fromarray(np.eye(2, dtype="u1")).getextrema()
    try:
        pil.Image.open(io.BytesIO(b"not an image"))
    except pil.UnidentifiedImageError as error:
        yield isinstance(error, OSError)


def with_pypdf(pypdf, path):
    writer, generic = pypdf.PdfWriter(), pypdf.generic
    page = writer.add_blank_page(200, 100)
    content = generic.DecodedStreamObject()
    content.set_data(b"BT /F1 12 Tf 10 50 Td (Hello) Tj ET")
    page[generic.NameObject("/Resources")] = generic.DictionaryObject(
        {generic.NameObject("/Font"): generic.DictionaryObject()}
    )
    page.replace_contents(content)
    writer.add_metadata({"/Title": "Report"})
    with open(path, "wb") as file:
        writer.write(file)
    reader = pypdf.PdfReader(io.BytesIO(path.read_bytes()))
    yield len(reader.pages), reader.metadata.title, reader.metadata["/Title"], path.read_bytes()
    yield [(each.extract_text(), each.mediabox.width, "/Contents" in each) for each in reader.pages]
    try:
        pypdf.PdfReader(io.BytesIO(b""))
    except pypdf.errors.PdfReadError as error:
        yield str(error), type(error).__name__


def with_lxml(lxml, path):
    etree = lxml.etree
    root = etree.fromstring("<a n='1'><b>x</b><b>y</b></a>")
    etree.SubElement(root, "c").text = "z"
    root.attrib["m"] = "2"
    yield etree.tostring(root), root.xpath("//b/text()"), dict(root.attrib), [child.tag for child in root]
    yield root[0].getparent() is root, root.find("missing"), len(root), root.xpath("count(b)")
    with open(path, "w+b") as file:
        root.getroottree().write(file)
        file.seek(0)
        yield etree.parse(file).getroot().get("n")
    yield lxml.html.fromstring("<p>a <i>b</i></p>").text_content()
    try:
        etree.fromstring("<a>")
    except etree.XMLSyntaxError as error:
        yield str(error), error.lineno, isinstance(error, SyntaxError), error.position


# What to do with each, and the submodules that plain Python has to import first.
LIBRARIES = {
    "yaml": [with_yaml],
    "markdown": [with_markdown, "extensions.toc"],
    "PIL": [with_pillow, "Image", "ImageDraw"],
    "pypdf": [with_pypdf],
    "lxml": [with_lxml, "etree", "html"],
}


def results_when_imported(name, path):
    job, *submodules = LIBRARIES[name]
    for submodule in submodules:
        importlib.import_module(f"{name}.{submodule}")
    return list(job(importlib.import_module(name), path))


if __name__ == "__main__":
    print(results_when_imported(sys.argv[1], Path("file")))
    print(type(sys.modules[sys.argv[1]]).__module__, file=sys.stderr)
