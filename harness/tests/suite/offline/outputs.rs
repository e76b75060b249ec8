//! Files that are there already, and results that would be too large.

use crate::support::Scratch;

#[test]
fn a_file_of_another_kind_is_never_replaced() {
    let scratch = Scratch::with_sample();
    scratch.write("prog.c", "int main(void);\n");
    scratch.write("package.json", r#"{"format": 1, "name": "theirs"}"#);
    scratch.write("linux/Makefile", "all:\n");
    scratch.sh("ln -s prog.c link; cp /bin/true host.o").ok();
    let state = || {
        scratch
            .sh("sha1sum prog.c package.json result.json host.o")
            .ok()
    };
    let before = state();
    for (command, kind) in [
        ("run -o prog.c", "a hookbench result"),
        ("tx --profile -o link", "a hookbench result"),
        (
            "vm --kernel linux -o package.json -- tx",
            "a hookbench result",
        ),
        ("run --capture result.json -o new.json", "a capture"),
        (
            "run --dump-maps package.json -o new.json",
            "a file from --dump-maps",
        ),
        ("check pass -o prog.c", "a capture"),
        ("export pass -o prog.c", "a BPF object"),
        ("export pass -o host.o", "a BPF object"),
        ("kernel --source linux -o prog.c", "a kernel image"),
    ] {
        scratch
            .hookbench(command)
            .expect(2, &[&format!("isn't {kind}")]);
    }
    assert_eq!(state(), before);
}

#[test]
fn one_of_the_same_kind_or_an_empty_one_is_and_keeps_its_mode() {
    let scratch = Scratch::new();
    scratch
        .sh("touch tc.o; chmod 600 tc.o; ln -s later.o link.o")
        .ok();
    for command in [
        "export pass -o tc.o",
        "export parse -o tc.o",
        "export pass -o link.o",
    ] {
        scratch.hookbench(command).ok();
    }
    scratch
        .sh("stat -c %a tc.o; grep -c parse tc.o; test -L link.o -a -s later.o")
        .expect(0, &["600"]);
}

#[test]
fn a_plan_for_too_large_a_result_is_refused_at_the_start() {
    let scratch = Scratch::new();
    for command in [
        "run --rounds 10000 --size 256,1514",
        "tx --rounds 10000 --size 64,128,256,512,1024",
        "vm --kernel a --kernel b --boots 100 -- run --rounds 100",
    ] {
        scratch
            .hookbench(command)
            .expect(2, &["the limit is 256 MiB"]);
    }
}
