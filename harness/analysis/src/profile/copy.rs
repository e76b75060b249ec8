//! The cost of generic XDP's copy, split by what is done.
//!
//! The names of the allocator's and the string functions change with the kernel's version, its
//! configuration and the CPU. So a sample is classified by its whole stack, and by the stems of names.

use strum::VariantArray;

use super::arm::{ArmId, ProfiledArm};
use super::attribution::Attribution;
use crate::stats::Estimate;
use crate::thresholds::STRAY_SHARE;
use hookbench_record::StackFrame;
use hookbench_record::model::{ArmName, Hook};

/// What `netif_receive_generic_xdp()` calls to get another buffer.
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
pub(super) const ARMS_WITHOUT_COPY: [Hook; 4] = [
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
    pub id: ArmId,
    /// The arm without the copy, against which the later freeing is measured.
    pub baseline: ArmName,
    pub parts: Vec<(CopyPart, Estimate)>,
    /// Of [`CopyPart::Freeing`], what comes after the hook.
    pub freeing_later: Estimate,
    pub sum: Estimate,
}

impl CopySplit {
    /// `None` unless `arm` is generic XDP, was seen to copy, and has an arm without the copy beside it.
    pub(super) fn of(arm: &ProfiledArm, all: &[ProfiledArm]) -> Option<Self> {
        let copies = |arm: &ProfiledArm| arm.stats.copied_share() > Some(STRAY_SHARE);
        if arm.id.label != ArmName::of(Hook::Xdpgeneric) || !copies(arm) {
            return None;
        }
        let baseline = ARMS_WITHOUT_COPY.iter().find_map(|&hook| {
            let mut others = all.iter().filter(|other| other.id.case == arm.id.case);
            others.find(|other| other.id.label == ArmName::of(hook) && !copies(other))
        })?;
        let usual = baseline.cost(frees_a_buffer)?;
        let later = arm.cost(frees_a_buffer)?.plus(-1.0, &usual)?;
        let mut parts = Vec::new();
        for &part in CopyPart::VARIANTS {
            let mut cost = arm.cost(|stack| part_of(stack) == Some(part))?;
            if part == CopyPart::Freeing {
                cost = cost.plus(1.0, &later)?;
            }
            parts.push((part, cost.estimate()));
        }
        let at_the_hook = arm.cost(|stack| part_of(stack).is_some())?;
        Some(Self {
            id: arm.id.clone(),
            baseline: baseline.id.label.clone(),
            parts,
            freeing_later: later.estimate(),
            sum: at_the_hook.plus(1.0, &later)?.estimate(),
        })
    }
}

fn has_stem(name: &str, stems: &[&str]) -> bool {
    stems.iter().any(|stem| name.contains(stem))
}

/// The kernel's functions, outermost first. `None` under the program, whose helpers copy too.
fn functions<'a>(found: &Attribution<'a>) -> Option<Vec<&'a str>> {
    let name = |frame: &&'a StackFrame| match frame {
        StackFrame::Function(name) => Some(name.as_str()),
        StackFrame::Program(_) => None,
    };
    found.stack.iter().map(name).collect()
}

/// `None` outside the copy.
fn part_of(found: &Attribution) -> Option<CopyPart> {
    let functions = functions(found)?;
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

fn frees_a_buffer(found: &Attribution) -> bool {
    let is_freer = |frame: &&StackFrame| matches!(frame, StackFrame::Function(name) if has_stem(name, &BUFFER_FREERS));
    part_of(found).is_none() && found.stack.iter().any(is_freer)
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
        part_of(&Attribution::of(frames.iter().collect()))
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
