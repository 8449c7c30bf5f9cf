.DEFAULT_GOAL := help
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready
STUBS := .venv/typings

# $(call options,PORT APP) gives --port "$PORT" --app "$APP" for those that are set.
# The shell reads each value from the environment, so it stays one word and is never echoed.
lower = $(shell echo $(1) | tr A-Z_ a-z-)
options = $(foreach name,$(1),$(if $($(name)),--$(2)$(call lower,$(name))="$$$(name)"))

.PHONY: help measure run flash deploy monitor hil fanin test lint bench clean

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-14s %s\n", $$1, $$2 }' Makefile

measure: $(READY) ## Connect time, RTT and loop delay [PORT APP CONFIG BROKER SAMPLES QOS JSON HTML BUDGET]
	@$(BIN)/mqrig measure $(call options,PORT APP CONFIG BROKER SAMPLES QOS JSON HTML BUDGET) $(ARGS)

run: $(READY) ## Run an app on the virtual board [APP CONFIG BROKER]
	@$(BIN)/mqrig run $(if $(APP),"$$APP",firmware/main.py) $(call options,CONFIG BROKER) $(ARGS)

flash: $(READY) ## Put MicroPython, the library, app and settings on a board [PORT IMAGE APP CONFIG]
	@$(BIN)/mqrig flash $(call options,PORT IMAGE APP CONFIG) $(ARGS)

deploy: $(READY) ## Copy only the files that changed [PORT APP CONFIG]
	@$(BIN)/mqrig deploy $(call options,PORT APP CONFIG) $(ARGS)

monitor: $(READY) ## Follow the serial log [PORT LEVEL LOG]
	@$(BIN)/mqrig monitor $(call options,PORT LEVEL LOG) $(ARGS)

hil: $(READY) ## Run the hardware-in-the-loop tests [PORT APP CONFIG BROKER]
	@$(BIN)/pytest tests/hil $(call options,PORT APP CONFIG BROKER,mqrig-) $(ARGS)

fanin: $(READY) ## Find the highest message rate that the backend sustains [BROKER DEVICES SCENARIO JSON HTML]
	@$(BIN)/mqrig fanin $(call options,BROKER DEVICES SCENARIO JSON HTML) $(ARGS)

test: $(READY) ## Run all tests; needs no board
	$(BIN)/pytest -n 5 --dist loadgroup $(ARGS)

lint: $(READY) $(STUBS) ## Run ruff and mypy
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/mypy --config-file mypy-micropython.ini firmware
	$(BIN)/mypy --config-file mypy-micropython.ini boards/virtual/standin

bench: $(READY) ## Check the speed, memory and accuracy targets; takes a while
	$(BIN)/pytest tests/bench -o python_files='bench_*.py' --timeout 3600 -s $(ARGS)

clean: ## Remove the environment
	rm -rf .venv

$(READY): pyproject.toml constraints.txt
	@echo "Setting up .venv (once)"
	@PYTHONPATH=host $(PYTHON) -m mqrig.tools.bootstrap .venv
	@$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@touch $@

$(STUBS): constraints.txt | $(READY)
	@$(BIN)/python -m pip install --quiet --upgrade --constraint constraints.txt --target $@ micropython-esp32-stubs
	@touch $@
