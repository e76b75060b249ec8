//! Mutation tests: each removes one of the rewrite's safeguards from an export, and `check` must notice.

use libbpf_sys as k;
use serde_json::Value;
use test_tag::tag;

use super::check::{failures, findings};
use super::guests::kernels;
use crate::support::Scratch;

type Instruction = [u8; 8];

fn instruction(code: u32, destination: u8, source: u8, immediate: i32) -> Instruction {
    let [a, b, c, d] = immediate.to_le_bytes();
    [code as u8, source << 4 | destination, 0, 0, a, b, c, d]
}

fn call(helper: u32) -> Instruction {
    instruction(k::BPF_JMP | k::BPF_CALL, 0, 0, helper as i32)
}

fn set_r0(value: i32) -> Instruction {
    instruction(k::BPF_ALU64 | k::BPF_MOV, 0, 0, value)
}

/// Exports the program as `undone.o`, with each `old` replaced by `new`.
fn export_with(scratch: &Scratch, program: &str, (old, new): (Instruction, Instruction)) {
    scratch
        .hookbench(&format!("export {program} -o whole.o"))
        .ok();
    let mut object = std::fs::read(scratch.path("whole.o")).unwrap();
    let (words, _) = object.as_chunks_mut();
    assert!(words.contains(&old), "{program} has no {old:x?}");
    words
        .iter_mut()
        .filter(|word| **word == old)
        .for_each(|word| *word = new);
    scratch.write("undone.o", object);
}

#[tag(root)]
#[test]
fn each_precaution_is_missed() {
    let scratch = Scratch::with_object("deployed");
    let without = |helper| (call(helper), set_r0(0));
    // Four bits for each XDP verdict, one more than tc's code. A pass becomes TC_ACT_OK.
    let ending_the_chain = (set_r0(0x88033), set_r0(0x88133));
    let undone = [
        (
            "block_port",
            without(k::BPF_FUNC_skb_pull_data),
            "headers-in-fragments: the verdict",
        ),
        (
            "vxlan_by_pointers",
            without(k::BPF_FUNC_skb_pull_data),
            "payload-in-fragments: ",
        ),
        (
            "pass_all",
            ending_the_chain,
            "filter-behind: what becomes of it",
        ),
        (
            "unwrap_6in4",
            (call(k::BPF_FUNC_skb_vlan_push), set_r0(-1)),
            "linear: skb->protocol",
        ),
        (
            "flip_second_byte",
            without(k::BPF_FUNC_skb_change_type),
            "linear: skb->pkt_type",
        ),
        (
            "unwrap_ipip",
            (call(k::BPF_FUNC_csum_update), set_r0(-1)),
            "hardware-checksum: skb->csum",
        ),
        ("block_port", without(k::BPF_FUNC_skb_vlan_push), "tagged: "),
        (
            "forward",
            without(k::BPF_FUNC_check_mtu),
            "small-mtu: what becomes of it",
        ),
    ];
    for (function, change, failure) in undone {
        export_with(&scratch, &format!("deployed.o:{function}"), change);
        let found = failures(&findings(
            &scratch,
            &format!("deployed.o:{function} --tc-program undone.o"),
            3,
        ));
        assert!(
            found.iter().any(|found| found.starts_with(failure)),
            "{function}: {found:?}"
        );
    }
}

#[tag(root)]
#[test]
fn an_export_that_asks_for_too_little_of_attach_is_found_out() {
    let scratch = Scratch::with_object("differences");
    let program = "differences.o:drop_pushed";
    scratch.hookbench(&format!("export {program} -o tc.o")).ok();
    scratch.sh(r#"sed -i 's/"gro":/"lro":/' tc.o"#).ok();
    let found = findings(&scratch, &format!("{program} --tc-program tc.o"), 3);
    assert_eq!(failures(&found), ["merged: the verdict"]);
}

/// Older verifiers assume that a tail call never succeeds, unless its result is XORed with a zero that they can't see.
#[tag(root)]
#[test]
fn a_fault_that_only_older_kernels_have_is_found_on_them() {
    let scratch = Scratch::with_object("unlike");
    let mixing = instruction(k::BPF_ALU64 | k::BPF_XOR | k::BPF_X, 0, 1, 0);
    let idling = instruction(k::BPF_ALU64 | k::BPF_MOV | k::BPF_X, 1, 1, 0);
    export_with(&scratch, "unlike.o:in_stages", (mixing, idling));
    let arguments = "unlike.o:in_stages --tc-program undone.o:in_stages";
    findings(&scratch, arguments, 0);

    let options: String = kernels()
        .iter()
        .map(|kernel| format!("--kernel '{kernel}' "))
        .collect();
    let outcome = scratch.hookbench(&format!("vm {options} --format json -- check {arguments}"));
    let by_kernel: Value = serde_json::from_str(&outcome.exits(3, &[]).stdout).unwrap();
    let all = by_kernel.as_object().unwrap();
    assert_eq!(all.len(), kernels().len());
    for found in all.values() {
        assert_eq!(failures(found)[0], "linear: what becomes of it");
    }
}
