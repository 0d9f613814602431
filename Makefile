# Each target sets up what it needs. Flags go in ARGS: make run ARGS="--train chats.jsonl"
PYTHON ?= python3
OLDEST_TRANSFORMERS = 5.17.0
MODEL_TESTS = tests/test_forward.py tests/test_run.py tests/test_adapters.py tests/test_rehearsal.py tests/test_resume.py \
	tests/test_shards.py

.PHONY: run preview test test-long test-oldest lint docs

run preview: .venv/installed
	.venv/bin/python -m finetune $@ $(ARGS)

test: .venv/installed
	.venv/bin/python -m pytest --numprocesses 2 --dist loadfile $(ARGS)

# All 20 kills, every launcher with fresh interpreters, and more architectures in shards.
test-long: .venv/installed
	FINETUNE_LONG_TESTS=1 .venv/bin/python -m pytest tests/test_kills.py tests/test_launch.py tests/test_shards.py $(ARGS)

test-oldest: .venv-oldest/installed
	.venv-oldest/bin/python -m pytest $(MODEL_TESTS) $(ARGS)

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

docs: .venv/installed
	.venv/bin/python -m finetune.checks > docs/checks.md
	.venv/bin/python -m finetune.reference > docs/settings.md

.venv/installed: setup.cfg constraints.txt
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet -c constraints.txt -e ".[dev]"
	touch $@

# That release of Transformers needs older versions of its own dependencies, so they are left to pip.
.venv-oldest/installed: setup.cfg constraints.txt
	$(PYTHON) -m venv .venv-oldest
	grep -viE '^(transformers|huggingface.hub|tokenizers)==' constraints.txt > .venv-oldest/constraints.txt
	.venv-oldest/bin/python -m pip install --quiet -c .venv-oldest/constraints.txt -e . pytest hypothesis transformers==$(OLDEST_TRANSFORMERS)
	touch $@
