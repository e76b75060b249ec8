//! Generated series with awkward messages and encodings, against `git am`.

use std::fs;
use std::path::Path;
use std::process::Command;

use super::{apply, input};

const MESSAGES: [&str; 6] = [
    "From the start, it was unset.",
    "From 10:30 on, in 2025, it failed.\n\n>From a reply",
    "Größe: 1 = 2\n\nSubject: not a header",
    "An example:\n\n    --- a/x\n    +++ b/x\n    @@ -1 +1 @@",
    "-- \nnot a signature",
    "Plain.",
];
const LINES: [&[u8]; 9] = [
    b"int a = 1;",
    "/* größe */".as_bytes(),
    b"/* gr\xf6\xdfe */",
    b"From here on",
    b"-- ",
    b"\ttrailing space ",
    b"",
    b"x =3D y; a line that is long enough to be wrapped when it is sent as quoted-printable text",
    b"++ b/looks/like/a/header",
];
const FILES: [&str; 3] = ["a.c", "b.c", "with space.c"];

fn sh(folder: &Path, script: &str) -> Vec<u8> {
    let mut shell = Command::new("sh");
    shell
        .args(["-ec", script])
        .current_dir(folder)
        .env("GIT_CONFIG_GLOBAL", "/dev/null");
    for role in ["AUTHOR", "COMMITTER"] {
        shell
            .env(format!("GIT_{role}_NAME"), "test")
            .env(format!("GIT_{role}_EMAIL"), "test@example.org");
    }
    let output = shell.output().unwrap();
    assert!(
        output.status.success(),
        "{script}: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    output.stdout
}

fn quoted_printable(body: &[u8]) -> Vec<u8> {
    let mut text = String::new();
    for line in body.split_inclusive(|&byte| byte == b'\n') {
        for (index, &byte) in line.iter().enumerate() {
            if index % 20 == 19 {
                text += "=\n";
            }
            if byte == b'\n' || (byte.is_ascii_graphic() && byte != b'=') {
                text.push(byte.into());
            } else {
                text += &format!("={byte:02X}");
            }
        }
    }
    text.into()
}

/// The last commit as a mail in one of the forms in which mailers send it.
fn last_mail(work: &Path, rng: &mut fastrand::Rng) -> Vec<u8> {
    let form = rng.usize(..4);
    if form == 0 {
        return sh(work, "git format-patch -1 --stdout --attach");
    }
    let mail = sh(work, "git format-patch -1 --stdout");
    let end = mail.windows(2).position(|pair| pair == b"\n\n").unwrap();
    let (head, body) = (String::from_utf8_lossy(&mail[..end]), &mail[end + 2..]);
    let (encoding, body) = match form {
        1 => return mail,
        2 => ("quoted-printable", quoted_printable(body)),
        _ => {
            fs::write(work.join("../body"), body).unwrap();
            ("base64", sh(work, "base64 ../body"))
        }
    };
    let head = head.replace("\nContent-Transfer-Encoding: 8bit", "");
    [
        format!("{head}\nContent-Transfer-Encoding: {encoding}\n\n").as_bytes(),
        &body,
        b"\n",
    ]
    .concat()
}

#[test]
fn the_patched_tree_equals_that_of_git_am() {
    for seed in 0..12 {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let scratch = tempfile::tempdir().unwrap();
        let [work, base, by_git] = ["work", "base", "by_git"].map(|name| scratch.path().join(name));
        sh(
            scratch.path(),
            "git init -q work; cd work; seq 9 > a.c; git add .; git commit -qm base; cp -r . ../base; cp -r . ../by_git",
        );
        let mut mbox = Vec::new();
        for number in 0..4 {
            let file = work.join(rng.choice(FILES).unwrap());
            let old = fs::read(&file).unwrap_or_default();
            let mut lines: Vec<&[u8]> = old.split(|&byte| byte == b'\n').collect();
            for _ in 0..3 {
                lines.insert(rng.usize(..lines.len()), rng.choice(LINES).unwrap());
            }
            fs::write(file, lines.join(&b'\n')).unwrap();
            fs::write(
                scratch.path().join("message"),
                format!("step {number}\n\n{}\n", rng.choice(MESSAGES).unwrap()),
            )
            .unwrap();
            sh(
                &work,
                "git add .; git commit -q --cleanup=verbatim -F ../message",
            );
            mbox.extend(last_mail(&work, rng));
        }
        let path = scratch.path().join("mbox");
        fs::write(&path, mbox).unwrap();
        sh(&by_git, "git am -q ../mbox");

        let changes = apply::apply(&input::read(&path).unwrap(), &base, 0).unwrap();
        for file in FILES {
            let ours = match changes.get(Path::new(file)) {
                Some(changed) => changed.clone().map(|(bytes, _)| bytes),
                None => fs::read(base.join(file)).ok(),
            };
            assert_eq!(
                ours,
                fs::read(by_git.join(file)).ok(),
                "{file} with seed {seed}"
            );
        }
    }
}

#[test]
fn a_failed_build_shows_the_compilers_error_and_not_only_makes() {
    let of_make = "make[5]: *** [net/ipv4/udp.o] Error 1\n".repeat(12);
    let error = "net/ipv4/udp.c:2138:9: error: 'count' undeclared";
    let shown = super::from_first_error(&format!("a warning\n{error}\n{of_make}"));
    assert_eq!(shown.lines().next(), Some(format!("  {error}").as_str()));
    let without_one = super::from_first_error(&format!("{of_make}No space left"));
    assert!(without_one.ends_with("No space left"));
}

#[test]
fn a_config_fragment_has_only_options_and_comments() {
    let read = |text: &str| {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, text).unwrap();
        super::read_config(file.path())
    };
    let clean = read("\u{feff}  CONFIG_A=y \r# CONFIG_B is not set").unwrap();
    assert_eq!(clean, "CONFIG_A=y\n# CONFIG_B is not set");
    for text in ["C\0O\0N\0F\0I\0G\0_\0A\0=\0y\0", "CONFIG_A=y\nB=y"] {
        let error = read(text).unwrap_err();
        assert!(error.to_string().contains("is no CONFIG_ line"), "{error}");
    }
}
