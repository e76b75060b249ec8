//! Compiles every `bpf/NAME.bpf.c` to `$OUT_DIR/NAME.o`.

use std::{env, error::Error, fs, path::Path, process::Command};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=bpf");
    println!("cargo::rerun-if-env-changed=CLANG");
    let clang = env::var("CLANG").unwrap_or_else(|_| "clang".into());
    let out = env::var("OUT_DIR")?;
    let libbpf_headers = env::var("DEP_BPF_INCLUDE")?;
    println!("cargo::rustc-env=LIBBPF_HEADERS={libbpf_headers}");
    // Debian keeps asm/types.h here, and clang doesn't look there for -target bpf.
    let multiarch = format!("/usr/include/{}-linux-gnu", env::consts::ARCH);

    for entry in fs::read_dir("bpf")? {
        let source = entry?.path();
        let file = source.file_name().unwrap_or_default().to_string_lossy();
        let Some(name) = file.strip_suffix(".bpf.c") else {
            continue;
        };
        let status = Command::new(&clang)
            .args(["-target", "bpf", "-mcpu=v2", "-O2", "-g", "-Wall", "-Werror"])
            .args(["-fdebug-compilation-dir=.", "-I", &libbpf_headers])
            .arg(format!("-fdebug-prefix-map={libbpf_headers}=libbpf"))
            .args(["-idirafter", &multiarch, "-c"])
            .arg(&source)
            .arg("-o")
            .arg(Path::new(&out).join(format!("{name}.o")))
            .status()
            .map_err(|e| format!("can't run {clang} ({e}): install clang, or name it in CLANG"))?;
        if !status.success() {
            return Err(format!("{clang} failed on {}", source.display()).into());
        }
    }
    Ok(())
}
