//! Generates the gRPC code, the build's name and the list of example jobs. protox parses the proto,
//! so no `protoc` is needed.

use std::error::Error;
use std::path::Path;
use std::{env, fs};

const NEARLY_ALL_ARE_LARGE: &str = "#[allow(clippy::large_enum_variant)]";

fn main() -> Result<(), Box<dyn Error>> {
    generate_grpc()?;
    name_build()?;
    list_examples()
}

fn generate_grpc() -> Result<(), Box<dyn Error>> {
    let files = ["gradwell.proto", "ps.proto", "leader.proto"];
    let descriptors = protox::compile(files, ["proto"])?;
    let plain = tonic_prost_build::configure()
        .bytes(".")
        .enum_attribute("WorkerToShard.kind", NEARLY_ALL_ARE_LARGE)
        .build_transport(false);
    // The tests' client knows only what proto/ says.
    let for_tests = Path::new(&env::var("OUT_DIR")?).join("plain");
    fs::create_dir_all(&for_tests)?;
    (plain.clone().out_dir(for_tests)).compile_fds(descriptors.clone())?;
    let serde = "#[derive(serde::Serialize, serde::Deserialize)]";
    let with_serde = ["CheckpointId", "Part", "PartialSteps", "Times", "Watched"].into_iter();
    let unless = |test| format!("#[serde(default, skip_serializing_if = {test:?})]");
    with_serde
        .fold(plain, |builder, name| builder.type_attribute(name, serde))
        .type_attribute("CheckpointId", "#[derive(PartialOrd, Ord)]")
        .type_attribute(".gradwell.cluster.Version", serde)
        .field_attribute("Part.dense", unless("Vec::is_empty"))
        .field_attribute("Part.hashes", unless("Vec::is_empty"))
        .field_attribute("Part.delta", unless("Option::is_none"))
        .field_attribute("Part.parity", unless("Option::is_none"))
        .extern_path(".gradwell.cluster.Role", "crate::cluster::Role")
        .extern_path(
            ".gradwell.cluster.Ledger",
            "crate::distributed::protocol::Ledger",
        )
        .compile_fds(descriptors)?;
    Ok(())
}

/// Any change to the source may change the plan or the bits, so all of it names the build.
fn name_build() -> Result<(), Box<dyn Error>> {
    let mut hash = xxhash_rust::xxh3::Xxh3::new();
    for folder in ["src", "proto"] {
        println!("cargo::rerun-if-changed={folder}");
        for path in glob::glob(&format!("{folder}/**/*"))? {
            let path = path?;
            if path
                .extension()
                .is_some_and(|end| end == "rs" || end == "proto" || end == "py")
            {
                hash.update(&fs::read(path)?);
            }
        }
    }
    println!("cargo::rerun-if-changed=Cargo.lock");
    hash.update(&fs::read("Cargo.lock")?);
    let version = env::var("CARGO_PKG_VERSION")?;
    println!(
        "cargo::rustc-env=GRADWELL_BUILD={version}+{:016x}",
        hash.digest()
    );
    Ok(())
}

/// Writes an array of each example's name, job and other files, for `gradwell init --example`.
fn list_examples() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=configs");
    let name = |path: &Path| path.file_name().unwrap_or_default().display().to_string();
    let mut entries = Vec::new();
    for path in glob::glob("configs/*.json")? {
        let path = path?;
        let (name, job) = (name(&path.with_extension("")), fs::read_to_string(&path)?);
        entries.push(format!("({name:?}, {job:?}, &[])"));
    }
    for path in glob::glob("configs/pytorch/*/job.json")? {
        let (path, mut files) = (path?, Vec::new());
        for file in glob::glob(&path.with_file_name("*.py").to_string_lossy())? {
            let file = file?;
            files.push((name(&file), fs::read_to_string(&file)?));
        }
        let (name, job) = (
            name(path.parent().unwrap_or(&path)),
            fs::read_to_string(&path)?,
        );
        entries.push(format!("({name:?}, {job:?}, &{files:?})"));
    }
    entries.sort();
    let out = Path::new(&env::var("OUT_DIR")?).join("examples.rs");
    Ok(fs::write(out, format!("[{}]", entries.join(", ")))?)
}
