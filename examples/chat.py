"""Chat with a language model. Each line of input is a turn.

python examples/chat.py [folder or hub name]
"""

import sys

import ggml_py as gg

model = gg.LanguageModel(sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct")
messages = []
for line in sys.stdin:
    messages.append({"role": "user", "content": line.strip()})
    stream = model.chat(messages, max_tokens=256)
    for text in stream:
        print(text, end="", flush=True)
    print()
    messages.append({"role": "assistant", "content": stream.replies[0].text})
