//! Models in Python. All but the tests of the job's keys need `GRADWELL_TORCH_PYTHON`.

mod faults;
mod features;
mod mistakes;
mod serve;

use std::fs;

use serde_json::{Value, json};

use crate::harness::*;

fn python() -> String {
    std::env::var("GRADWELL_TORCH_PYTHON").expect("it names a Python with PyTorch")
}

/// Writes `model.py` and `job.json`, and returns their job flags.
fn write_job(folder: &Folder, source: &str, mut job: Value) -> String {
    job["model"]["python"] = json!("model.py");
    folder.write("model.py", source);
    folder.write("job.json", job.to_string());
    format!("--config job.json --model_dir model --python {}", python())
}

fn model_file(name: &str) -> String {
    fs::read_to_string(repository(&format!("tests/python/models/{name}.py"))).unwrap()
}

fn run_script(script: &str, case: &str) {
    let folder = Folder::new();
    let mut check = folder.command(&python(), "-B");
    let script = repository(&format!("tests/python/{script}.py"));
    check
        .envs(std::env::vars())
        .arg(script)
        .args([BINARY, case]);
    check
        .start()
        .patient(std::time::Duration::from_secs(600))
        .exits(0);
}

macro_rules! scripts {
    ($($test:ident: $script:literal $case:literal,)*) => {$(
        #[test]
        #[ignore = "needs PyTorch"]
        fn $test() {
            run_script($script, $case);
        }
    )*};
}

scripts! {
    each_optimizer_gives_the_weights_of_a_plain_loop: "check_torch" "optimizers",
    buffers_and_unused_parameters_are_as_in_a_plain_loop: "check_torch" "modules",
    a_compiled_module_trains_like_an_eager_one: "check_torch" "compiled",
    warm_starts_and_freezing_are_as_in_a_plain_loop: "check_torch" "warm_starts",
    windows_are_as_in_a_plain_loop: "check_torch" "windows",
    the_gpt_example_learns: "check_pytorch_examples" "gpt",
    the_unet_example_learns: "check_pytorch_examples" "unet",
    the_text_classifier_example_learns: "check_pytorch_examples" "text_classifier",
    the_next_item_example_learns: "check_pytorch_examples" "next_item",
}
