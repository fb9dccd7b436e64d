//! Generates the gRPC code and the list of example jobs. protox parses the proto, so no `protoc` is needed.

use std::error::Error;
use std::path::Path;
use std::{env, fs};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    let descriptors = protox::compile(["gradwell.proto"], ["proto"])?;
    tonic_prost_build::configure()
        .bytes(".")
        .build_transport(false)
        .compile_fds(descriptors)?;
    list_examples()
}

/// Writes an array of each job's name and text, for `gradwell init --example`.
fn list_examples() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=configs");
    let mut entries = Vec::new();
    for entry in fs::read_dir(env::current_dir()?.join("configs"))? {
        let path = entry?.path();
        let file = path.file_name().unwrap_or_default().to_string_lossy();
        if let Some(name) = file.strip_suffix(".json") {
            entries.push(format!("({name:?}, {:?})", fs::read_to_string(&path)?));
        }
    }
    entries.sort();
    let out = Path::new(&env::var("OUT_DIR")?).join("examples.rs");
    Ok(fs::write(out, format!("[{}]", entries.join(", ")))?)
}
