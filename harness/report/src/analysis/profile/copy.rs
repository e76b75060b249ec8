//! The cost of generic XDP's copy, split by what is done.
//!
//! The names of the allocator's and the string functions change with the kernel's version, its
//! configuration and the CPU. So a sample is judged by its whole stack, and by the stems of names.

use strum::VariantArray;

use super::Profiled;
use super::owners::Owner;
use crate::analysis::measured::copied_share;
use crate::analysis::shares::NOTABLE;
use crate::stats::Estimate;
use hookbench_record::StackFrame;
use hookbench_record::model::{Hook, Label};

/// The ways in which the hook asks for another buffer.
const COPIERS: [&str; 5] = [
    "check_for_xdp",
    "cow_data",
    "expand_head",
    "pull_tail",
    "linearize",
];
const ALLOCATORS: [&str; 1] = ["alloc"];
/// Linux 7.3 clears pages with one instruction, inlined into the last two, which do little else.
const ZEROERS: [&str; 6] = [
    "memset",
    "clear_page",
    "clear_highpage",
    "init_pages",
    "post_alloc_hook",
    "prep_new_page",
];
const FREERS: [&str; 6] = [
    "free",
    "release",
    "consume",
    "put_page",
    "folio_put",
    "unref",
];
const MOVERS: [&str; 4] = ["memcpy", "memmove", "copy_bits", "store_bits"];
/// Where any skb gives up its buffer and its pages.
const BUFFER_FREERS: [&str; 2] = ["skb_release_data", "free_head"];
/// The arms that need not copy, the nearest to generic XDP first.
pub(super) const SPARING: [Hook; 4] = [
    Hook::XdpgenericNolinear,
    Hook::ClsBpf,
    Hook::Tcx,
    Hook::None,
];

#[derive(Debug, Clone, Copy, PartialEq, strum::Display, VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum CopyPart {
    Allocating,
    Zeroing,
    Copying,
    /// The old buffer at the hook, and what the new one later costs more to free.
    Freeing,
    /// The copying functions' own work on the skb.
    Rest,
}

#[derive(Debug)]
pub struct CopySplit {
    /// A place among the cases of the findings.
    pub case: usize,
    pub arm: Label,
    /// The arm without the copy, against which the later freeing is measured.
    pub sparing: Label,
    pub parts: Vec<(CopyPart, Estimate)>,
    /// Of [`CopyPart::Freeing`], what comes after the hook.
    pub freeing_later: Estimate,
    pub sum: Estimate,
}

impl CopySplit {
    /// `None` unless `arm` is generic XDP, was seen to copy, and has a sparing arm beside it.
    pub(super) fn of(arm: &Profiled, all: &[Profiled]) -> Option<Self> {
        if arm.of.label != Label::of(Hook::Xdpgeneric) || !copies(arm) {
            return None;
        }
        let beside = |hook: &Hook| {
            let mut others = all.iter().filter(|other| other.of.case == arm.of.case);
            others.find(|other| other.of.label == Label::of(*hook) && !copies(other))
        };
        let sparing = SPARING.iter().find_map(beside)?;
        let later = arm
            .cost(frees_a_buffer)?
            .minus(&sparing.cost(frees_a_buffer)?)?;
        let mut parts = Vec::new();
        for &part in CopyPart::VARIANTS {
            let mut cost = arm.cost(|owner| part_of(owner) == Some(part))?;
            if part == CopyPart::Freeing {
                cost = cost.plus(&later)?;
            }
            parts.push((part, cost.estimate()));
        }
        let at_the_hook = arm.cost(|owner| part_of(owner).is_some())?;
        Some(Self {
            case: arm.of.case,
            arm: arm.of.label.clone(),
            sparing: sparing.of.label.clone(),
            parts,
            freeing_later: later.estimate(),
            sum: at_the_hook.plus(&later)?.estimate(),
        })
    }
}

fn copies(arm: &Profiled) -> bool {
    copied_share(arm.summary).is_some_and(|share| share > NOTABLE)
}

fn has_stem(name: &str, stems: &[&str]) -> bool {
    stems.iter().any(|stem| name.contains(stem))
}

/// The kernel's functions, outermost first. `None` under the program, whose helpers copy too.
fn functions<'a>(owner: &Owner<'a>) -> Option<Vec<&'a str>> {
    let name = |frame: &&'a StackFrame| match frame {
        StackFrame::Function(name) => Some(name.as_str()),
        StackFrame::Program(_) => None,
    };
    owner.stack.iter().map(name).collect()
}

/// `None` outside the copy.
fn part_of(owner: &Owner) -> Option<CopyPart> {
    let functions = functions(owner)?;
    let is_hook = |name: &&str| name.contains("xdp") && name.contains("generic");
    let hook = functions.iter().rposition(is_hook)?;
    // The hook also sends and drops, and that may lead to a copy of another kind.
    let [first, callees @ ..] = &functions[hook + 1..] else {
        return None;
    };
    if has_stem(functions[hook], &["_tx", "redirect", "_run_"]) {
        return None;
    }
    // memcpy has no frame pointer, so an unwinder that follows those skips its caller.
    if has_stem(first, &MOVERS) && callees.is_empty() {
        return Some(CopyPart::Copying);
    }
    if !has_stem(first, &COPIERS) {
        return None;
    }
    for (depth, name) in callees.iter().enumerate() {
        if has_stem(name, &FREERS) {
            return Some(CopyPart::Freeing);
        } else if has_stem(name, &ALLOCATORS) {
            let zeroes = callees[depth..].iter().any(|name| has_stem(name, &ZEROERS));
            return Some([CopyPart::Allocating, CopyPart::Zeroing][usize::from(zeroes)]);
        } else if has_stem(name, &MOVERS) {
            return Some(CopyPart::Copying);
        }
    }
    Some(CopyPart::Rest)
}

fn frees_a_buffer(owner: &Owner) -> bool {
    let is_freer = |frame: &&StackFrame| matches!(frame, StackFrame::Function(name) if has_stem(name, &BUFFER_FREERS));
    part_of(owner).is_none() && owner.stack.iter().any(is_freer)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn part(stack: &str) -> Option<CopyPart> {
        let frames = Vec::from_iter(
            stack
                .split(' ')
                .map(|name| StackFrame::Function(name.into())),
        );
        part_of(&Owner::of(frames.iter().collect()))
    }

    #[test]
    fn a_part_is_found_by_its_place_under_any_kernels_names() {
        use CopyPart::*;
        for (below_the_hook, expected) in [
            (
                "pskb_expand_head kmalloc_reserve __kmalloc_node_track_caller memset_erms",
                Zeroing,
            ),
            (
                "pskb_expand_head __kmalloc_node_track_caller_noprof __pi_memset",
                Zeroing,
            ),
            (
                "skb_pp_cow_data page_pool_alloc_pages get_page_from_freelist clear_page_erms",
                Zeroing,
            ),
            (
                "pskb_expand_head kmalloc_reserve a_name_from_next_year",
                Allocating,
            ),
            (
                "pskb_expand_head kmalloc_reserve ___slab_alloc get_freelist",
                Allocating,
            ),
            ("pskb_expand_head memcpy_orig", Copying),
            ("__pskb_pull_tail skb_copy_bits __pi_memcpy", Copying),
            ("pskb_expand_head skb_free_head kfree memset_orig", Freeing),
            ("__pskb_pull_tail", Rest),
            ("memcpy_orig", Copying),
            (
                "pskb_expand_head kmalloc_reserve ___kmalloc_large_node post_alloc_hook",
                Zeroing,
            ),
            (
                "__pskb_pull_tail __folio_put __mem_cgroup_uncharge",
                Freeing,
            ),
        ] {
            let stack = format!("__netif_receive_skb_core do_xdp_generic {below_the_hook}");
            assert_eq!(part(&stack), Some(expected), "{stack}");
        }
    }

    #[test]
    fn the_same_functions_elsewhere_are_no_part_of_it() {
        for stack in [
            "tcp_sendmsg pskb_expand_head memcpy",
            "do_xdp_generic",
            "do_xdp_generic bpf_prog_run_generic_xdp memcpy",
            "do_xdp_generic sk_skb_reason_drop kfree",
            "do_xdp_generic generic_xdp_tx pskb_expand_head memcpy",
            "do_xdp_generic xdp_do_generic_redirect xsk_generic_rcv memcpy",
        ] {
            assert_eq!(part(stack), None, "{stack}");
        }
    }
}
