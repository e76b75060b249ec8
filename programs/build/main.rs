//! Compiles every `bpf/NAME.bpf.c` to `$OUT_DIR/NAME.o`, and generates `$OUT_DIR/layout.rs`.

mod layout;

use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// The structs that the harness shares with each object.
const SHARED: [(&str, &[&str]); 7] = [
    (
        "probe.o",
        &[
            "watched",
            "filter",
            "scope",
            "control",
            "histogram",
            "tally_counts",
            "tally",
        ],
    ),
    (
        "counter.o",
        &["counter_settings", "frame_count", "cpu_slot"],
    ),
    ("queues.o", &["queue_taken", "transmission"]),
    (
        "audit.o",
        &["audit_settings", "census", "audit", "kept_frame"],
    ),
    ("check.o", &["case_params", "skb_event"]),
    ("adapter.o", &["hookbench_device", "parser", "scratch"]),
    ("sink.o", &["sink_settings", "arrivals"]),
];

fn main() -> Result<()> {
    println!("cargo::rerun-if-changed=bpf");
    println!("cargo::rerun-if-env-changed=CLANG");
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let libbpf_headers = env::var("DEP_BPF_INCLUDE")?;
    println!("cargo::rustc-env=LIBBPF_HEADERS={libbpf_headers}");

    for entry in fs::read_dir("bpf")? {
        let source = entry?.path();
        let file = source.file_name().unwrap_or_default().to_string_lossy();
        if let Some(name) = file.strip_suffix(".bpf.c") {
            compile(&source, &out.join(format!("{name}.o")), &libbpf_headers)?;
        }
    }
    let mut layouts = String::new();
    for (object, structs) in SHARED {
        layouts += &layout::generate(&out.join(object), structs)?;
    }
    Ok(fs::write(out.join("layout.rs"), layouts)?)
}

fn compile(source: &Path, object: &Path, libbpf_headers: &str) -> Result<()> {
    let clang = env::var("CLANG").unwrap_or_else(|_| "clang".into());
    // Debian keeps asm/types.h here, and clang doesn't look there for -target bpf.
    let multiarch = format!("/usr/include/{}-linux-gnu", env::consts::ARCH);
    let status = Command::new(&clang)
        .args([
            "-target", "bpf", "-mcpu=v2", "-O2", "-g", "-Wall", "-Werror",
        ])
        .args(["-fdebug-compilation-dir=.", "-I", libbpf_headers])
        .arg(format!("-fdebug-prefix-map={libbpf_headers}=libbpf"))
        .args(["-idirafter", &multiarch, "-c"])
        .arg(source)
        .arg("-o")
        .arg(object)
        .status()
        .map_err(|error| {
            format!("can't run {clang} ({error}): install clang, or name it in CLANG")
        })?;
    if !status.success() {
        return Err(format!("{clang} failed on {}", source.display()).into());
    }
    Ok(())
}
