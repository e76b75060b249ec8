//! Mistakes that are caught before anything runs.

use crate::support::Scratch;

#[test]
fn an_output_never_replaces_an_input_or_another_output() {
    let scratch = Scratch::new();
    scratch
        .sh("echo mine > input; ln -s input link; ln input twin")
        .ok();
    for command in [
        "run --program input -o input",
        "run --program input:function -o ./link",
        "run --baseline input --capture twin",
        "run --map-file map=input --dump-maps input",
        "run --traffic pcap:input --capture input",
        "vm --kernel input -o input -- tx",
        "kernel --source . --patch input -o input",
    ] {
        scratch.hookbench(command).expect(2, &["is an input"]);
    }
    scratch
        .hookbench("run -o new --capture ./new")
        .expect(2, &["is given for two outputs"]);
    assert_eq!(scratch.sh("cat input").ok(), "mine\n");
}

#[test]
fn the_cause_is_named() {
    let scratch = Scratch::new();
    scratch
        .hookbench("run -o nodir/x.json")
        .expect(1, &["there is no folder nodir"]);
    scratch
        .hookbench("run --traffic xsk --batch 100000")
        .expect(2, &["--batch 100000", "1 to 1024"]);
    scratch.write("capture", b"\x28\xb5\x2f\xfd");
    scratch
        .hookbench("run --traffic pcap:capture")
        .expect(1, &["not a pcap or pcapng capture, plain or gzipped"]);
}
