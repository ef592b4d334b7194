"""Ollama's store and LM Studio's folder, laid out under a home of the test's own."""

import hashlib
import json
import shutil


class Home:
    def __init__(self, path):
        self.path = path
        self.ollama, self.lmstudio = path / ".ollama/models", path / ".lmstudio"

    def add_to_ollama(self, name, gguf, **texts):
        """`name` is HOST/NAMESPACE/MODEL:TAG or MODEL:TAG. Returns the manifest's path."""
        layers = {"model": gguf.read_bytes()} | {k: text.encode() for k, text in texts.items()}
        manifest = {
            "schemaVersion": 2,
            "config": self._blob("application/vnd.docker.container.image.v1+json", b"{}"),
            "layers": [
                self._blob(f"application/vnd.ollama.image.{k}", v) for k, v in layers.items()
            ],
        }
        whole = name if "/" in name else f"registry.ollama.ai/library/{name}"
        return write_json(self.ollama / "manifests" / whole.replace(":", "/"), manifest)

    def add_to_lmstudio(self, key, source, root=None):
        """Copies a GGUF file to PUBLISHER/REPO/FILE, or a folder to PUBLISHER/REPO."""
        path = (root or self.lmstudio / "models") / key
        path.parent.mkdir(parents=True, exist_ok=True)
        return (shutil.copytree if source.is_dir() else shutil.copy)(source, path)

    def name_in_lmstudio(self, name, repo):
        """Gives a repository a name of LM Studio's own catalogue."""
        user, repo = repo.split("/")
        sources = [{"type": "huggingface", "user": user, "repo": repo}]
        manifest = {"dependencies": [{"purpose": "baseModel", "sources": sources}]}
        write_json(self.lmstudio / "hub/models" / name / "manifest.json", manifest)

    def state(self):
        """Changes with any write."""
        return {path: path.stat().st_ctime_ns for path in self.path.rglob("*")}

    def _blob(self, kind, data):
        digest = hashlib.sha256(data).hexdigest()
        (self.ollama / "blobs").mkdir(parents=True, exist_ok=True)
        (self.ollama / "blobs" / f"sha256-{digest}").write_bytes(data)
        return {"mediaType": kind, "digest": f"sha256:{digest}", "size": len(data)}


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))
    return path
