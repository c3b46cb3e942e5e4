from tools.generate import generated_files


def test_builders_and_reference_match_the_schemas():
    for path, text in generated_files().items():
        assert path.read_text(encoding="utf-8") == text, f"{path.name} is stale: run make generate"
