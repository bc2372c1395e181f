"""Answers a question from a folder of notes, with an embedding model and a chat model.

python notes.py embedder.cpu.pte model.cpu.pte ~/notes "When is the dentist?"
"""

import sys
import textwrap
from pathlib import Path

import ptero

PASSAGE_CHARACTERS = 600
PASSAGES_IN_PROMPT = 3

if len(sys.argv) != 5:
    sys.exit(__doc__)
embedder_file, model_file, folder, question = sys.argv[1:]

passages: list[tuple[Path, str]] = []
for path in sorted(Path(folder).rglob("*")):
    if path.suffix.lower() in (".md", ".txt") and path.is_file():
        data = path.read_bytes()
        encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        note = data.decode(encoding, errors="replace").replace("\r\n", "\n")
        for paragraph in note.split("\n\n"):
            passages += [(path, text) for text in textwrap.wrap(paragraph, PASSAGE_CHARACTERS)]
if not passages:
    sys.exit(f"{folder} has no .md or .txt file with text in it")

with ptero.load_embedder(embedder_file) as embedder:
    # Some models mark queries and documents with prompts of their own.
    prompts = embedder.prompts
    texts = [text for _, text in passages]
    index = embedder.embed(texts, prompt=prompts.get("document"), normalize=True, truncate=True)
    [query] = embedder.embed(question, prompt=prompts.get("query"), normalize=True)
for remark in index.notes:
    print(remark, file=sys.stderr)

cosines = [sum(a * b for a, b in zip(row, query, strict=True)) for row in index]
best = sorted(range(len(passages)), key=lambda at: -cosines[at])[:PASSAGES_IN_PROMPT]
for at in best:
    print(f"{cosines[at]:.2f} {passages[at][0]}", file=sys.stderr)

notes = "\n\n".join(texts[at] for at in best)
with ptero.load(model_file) as model:
    prompt = f"Notes:\n\n{notes}\n\nAnswer from these notes: {question}"
    for token in model.stream(prompt, max_tokens=200):
        print(token.text, end="", flush=True)
print()
