"""Answers a question from a folder of text and Markdown files: embed, rerank, chat.

python examples/ask_documents.py FOLDER "QUESTION"
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import treadle

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
WRITER = "HuggingFaceTB/SmolLM2-360M-Instruct"
PASSAGE_WORDS, OVERLAP = 100, 20
CANDIDATES, QUOTED = 20, 3


def passages(folder: Path) -> Iterator[tuple[str, str]]:
    """Overlapping runs of words, each with its file's name."""
    for path in sorted([*folder.rglob("*.md"), *folder.rglob("*.txt")]):
        words = path.read_text("utf-8", errors="replace").split()
        for first in range(0, len(words), PASSAGE_WORDS - OVERLAP):
            yield str(path.relative_to(folder)), " ".join(words[first : first + PASSAGE_WORDS])


def main(folder: str, question: str) -> None:
    if not (found := list(passages(Path(folder)))):
        sys.exit(f"{folder} has no .md or .txt file with any text")
    names, texts = zip(*found, strict=True)

    # Vectors are quick to compare, and narrow the folder to a few candidates.
    with treadle.load(EMBEDDER) as embedder:
        index = embedder.embed(texts, truncate=True, progress_bar=sys.stderr.isatty())
        [asked] = embedder.embed([question])
    nearest = (index @ asked).argsort()[::-1][:CANDIDATES]

    # A reranker reads the question with each of them, which is slower and more accurate.
    with treadle.load(RERANKER) as reranker:
        scores = reranker.rerank(question, [texts[i] for i in nearest], truncate=True)
    best = [nearest[i] for i in scores.argsort()[::-1][:QUOTED]]

    quoted = "\n\n".join(texts[i] for i in best)
    content = f"{quoted}\n\nAnswer from the text above. {question}"
    with treadle.load(WRITER) as writer:
        reply = writer.chat(
            [{"role": "user", "content": content}], max_new_tokens=200, temperature=0
        )
    print(reply.text)
    print("Sources:", ", ".join(dict.fromkeys(names[i] for i in best)))


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
