"""Rewrites the generated files."""

from codegen.files import generated_files

for path, content in generated_files().items():
    if not path.exists() or path.read_text() != content:
        path.write_text(content)
        print(f"wrote {path}")
