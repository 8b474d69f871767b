"""Writes the tokens and the encoder beside this file: python write_data.py FOLDER_OF_TSV_FILES.

It needs `pip install "tokenizers>=1"`, and downloads all-MiniLM-L6-v2 from Hugging Face.
"""

import shutil
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Padding, Tokenizer, Truncation

ENCODER, TOKENS = "sentence-transformers/all-MiniLM-L6-v2", 48

if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    here = Path(__file__).parent
    shutil.copyfile(hf_hub_download(ENCODER, "model.safetensors"), here / "encoder.safetensors")
    tokenizer = Tokenizer.from_file(hf_hub_download(ENCODER, "tokenizer.json"))
    tokenizer.truncation, tokenizer.padding = Truncation(TOKENS), Padding(length=TOKENS)
    for split in ("train", "dev", "test"):
        lines = Path(sys.argv[1], f"{split}.tsv").read_text("utf-8-sig").splitlines()
        rows = [line.rpartition("\t")[::2] for line in lines if line.rstrip()[-1:].isdigit()]
        x = [each.ids for each in tokenizer.compile().encode_batch([text for text, _ in rows])]
        np.savez(here / f"{split}.npz", x=np.array(x, np.int32), y=[int(y) for _, y in rows])
