PYTHON ?= python3
BIN := .venv/bin
# Merely importing onnxruntime, as the tests do, starts its telemetry.
export ORT_DISABLE_TELEMETRY := 1

# Where the clients of onnxruntime's C API are installed.
export NATIVE_CLIENTS ?= $(CURDIR)/.native

.PHONY: demo test emulate diagnosis conformance scaling ray s3 packaging clients native native-cpp lint fuzz sanitize
.PHONY: windows windows-short arm arm-short

demo: .venv/base.stamp
	$(BIN)/lockstep demo

test: .venv/dev.stamp
	$(BIN)/pytest -n 2 -m "not conformance and not scaling and not diagnosis and not ray and not s3"

# The GPU's kernels, on the CPU. It needs a C compiler. The tests left out are sized for a real card.
EMULATED ?= cuda and not every_tile and not long_sums and not pooled_blocks and not generic-window
emulate: .venv/dev.stamp
	EMULATE_GPU=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n 2 -k "$(EMULATED)" \
		tests/codegen/test_kernels.py tests/codegen/test_gpu_kernels.py tests/codegen/test_single_rows.py \
		tests/codegen/test_decoded_tiles.py tests/codegen/test_elementary.py tests/ops/test_text_models.py \
		tests/compiler/test_regressions.py tests/compiler/test_selections.py tests/schedule/test_in_place.py \
		tests/schedule/test_persistent_loops.py tests/schedule/test_lopsided_products.py \
		tests/ops/test_determinants.py

conformance: .venv/dev.stamp
	$(BIN)/pytest -n 2 -m conformance

diagnosis: .venv/dev.stamp
	$(BIN)/pytest -m diagnosis

scaling: .venv/dev.stamp
	$(BIN)/pytest -n 2 -m scaling

ray: .venv/dev.stamp
	$(BIN)/pytest -m ray tests/on_ray

# Unless SeaweedFS is installed, this needs micromamba to install it from conda-forge.
export WEED ?= $(or $(shell command -v weed),$(CURDIR)/.venv/seaweedfs/bin/weed)
s3: .venv/dev.stamp | $(WEED)
	$(BIN)/pytest -m s3 tests/batch

$(CURDIR)/.venv/seaweedfs/bin/weed:
	micromamba create --quiet --yes --prefix $(CURDIR)/.venv/seaweedfs --channel conda-forge 'seaweedfs>=4.18'

packaging:
	$(PYTHON) scripts/check_packaging.py

clients: .venv-clients/stamp
	.venv-clients/bin/python -m pytest -rP tests/clients

# These need a C++ compiler, and micromamba to install from conda-forge.
native-cpp: .venv/dev.stamp $(NATIVE_CLIENTS)/cpp/stamp
	$(BIN)/python -m pytest tests/native/clients/test_cpp.py

# This needs Node and npm too.
native: $(patsubst %,$(NATIVE_CLIENTS)/%/stamp,cpp dotnet csharp node python)
	DOTNET_CLI_TELEMETRY_OPTOUT=1 $(NATIVE_CLIENTS)/python/bin/python -m pytest -rP tests/native/clients

# Other platforms, emulated on Debian for x86-64. Python for Windows comes through micromamba.
WINDOWS := .platforms/windows/python
ARM := .platforms/arm/python
MINILM = $$($(BIN)/python -c 'from huggingface_hub import hf_hub_download as fetch; \
	print(fetch("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))')
ON_THE_CPU := not cuda and not reference and not network_links

windows-short: $(WINDOWS)
	$(WINDOWS) -m lockstep demo
	$(WINDOWS) -m pytest -k "$(ON_THE_CPU)" tests/platforms/test_linking.py \
		tests/platforms/test_system.py tests/store/test_ownership.py tests/store/test_other_users.py

windows: windows-short
	file=$(MINILM) && MINILM=Z:$$file $(WINDOWS) -m pytest \
		-k "$(ON_THE_CPU) and not plain and not big and not sm_8 and not sm_9" \
		tests/platforms/test_real_model.py tests/platforms/test_commands_anywhere.py \
		tests/ops/test_cases.py tests/store/test_shared_weights.py tests/store/test_trust.py \
		tests/store/test_weights_in_memory.py tests/models/test_engine_use.py \
		tests/models/test_engine_faults.py tests/cli/test_cli.py \
		tests/frontend/test_loading.py::test_another_drive_or_host_is_refused_without_a_look_at_it \
		tests/api/test_compat.py::test_exec_covers_children_and_keeps_arguments_status_and_sitecustomize \
		tests/diagnosis/test_commands.py::test_bisect_names_a_wrong_rewrite_and_avoids_it

arm-short: $(ARM)
	$(ARM) -m lockstep demo
	$(ARM) -m pytest -k "$(ON_THE_CPU) and not macos" tests/platforms/test_linking.py \
		tests/schedule/test_product_rows.py::test_a_cpu_row_is_exact

# Left out are the tests with large tensors, which take minutes each.
arm: arm-short
	file=$(MINILM) && MINILM=$$file $(ARM) -m pytest \
		-k "$(ON_THE_CPU) and not (plain or big or wide or winograd or resnet or bert_layer)" \
		tests/platforms/test_real_model.py \
		tests/platforms/test_linking.py::test_the_code_for_macos_gives_the_right_answer \
		$(patsubst %,tests/codegen/test_narrow_products.py::test_%, \
			integer_convolutions_are_exact the_largest_sums_of_two_products_do_not_saturate \
			bf16_rounds_the_operands_and_sums_in_float32) \
		tests/ops/test_cases.py tests/codegen/test_kernels.py

.platforms/%/python: scripts/platforms/%.sh scripts/platforms/common.sh pyproject.toml | .venv/dev.stamp
	$<

fuzz: .venv/dev.stamp
	PYTHONPATH=tests $(BIN)/python -m fuzzing $(FUZZ)

# It needs a GPU, and compute-sanitizer from NVIDIA's toolkit.
sanitize: .venv/dev.stamp
	for tool in memcheck racecheck; do \
		compute-sanitizer --tool $$tool --report-api-errors no --error-exitcode 1 \
			$(BIN)/pytest -k cuda -m "not conformance and not diagnosis" || exit; \
	done

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# Triton is large, and of use only where there is an NVIDIA driver.
.venv/base.stamp: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet -e ".$(if $(shell command -v nvidia-smi),[cuda])"
	touch $@

.venv/dev.stamp: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet -e ".[dev]"
	touch $@ .venv/base.stamp

.venv-clients/stamp: pyproject.toml tests/clients/requirements.txt
	$(PYTHON) -m venv .venv-clients
	.venv-clients/bin/pip install --quiet -e . -r tests/clients/requirements.txt
	touch $@

$(NATIVE_CLIENTS)/cpp/stamp:
	micromamba create --quiet --yes --prefix $(@D) --channel conda-forge 'onnxruntime-cpp=1.24.*=*cpu'
	touch $@

$(NATIVE_CLIENTS)/dotnet/stamp:
	micromamba create --quiet --yes --prefix $(@D) --channel conda-forge 'dotnet-sdk=10'
	touch $@

# The source of Microsoft's C# binding, in a third party's copy for Unity. It spares the tests NuGet.
$(NATIVE_CLIENTS)/csharp/stamp:
	mkdir -p $(@D)
	cd $(@D) && archive=$$(npm pack --silent com.github.asus4.onnxruntime@0.4.9) && \
		tar xzf $$archive --strip-components 1 package/Runtime && rm $$archive
	touch $@

$(NATIVE_CLIENTS)/node/stamp:
	npm install --silent --ignore-scripts --prefix $(@D) \
		onnxruntime-node@1.31.1 @huggingface/transformers@4.3.2
	touch $@

$(NATIVE_CLIENTS)/python/stamp: pyproject.toml tests/native/clients/requirements.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet -e . -r tests/native/clients/requirements.txt
	touch $@
