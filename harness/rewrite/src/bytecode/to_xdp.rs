//! Rewrites a tc program to run at XDP, where it needs no more of the skb than XDP can tell.

use std::collections::BTreeSet;

use libbpf_sys as k;

use super::code::Edit;
use super::dataflow::{Dataflow, Value};
use super::op::{self, Op, R0, R1, R6, R9, sk_buff, tc, xdp, xdp_md};
use super::scratch::{borrowing, with_saved_registers_set};
use super::{Code, Refusal, Symbols};

/// `struct __sk_buff`, one name per 32-bit word, as far as names help a refusal.
const FIELDS: &str = "len pkt_type mark queue_mapping protocol vlan_present vlan_tci vlan_proto \
    priority ingress_ifindex ifindex tc_index cb cb cb cb cb hash tc_classid data data_end napi_id \
    family remote_ip4 local_ip4 remote_ip6 remote_ip6 remote_ip6 remote_ip6 local_ip6 local_ip6 \
    local_ip6 local_ip6 remote_port local_port data_meta flow_keys flow_keys tstamp tstamp wire_len \
    gso_segs sk sk gso_size tstamp_type hwtstamp hwtstamp";

/// Common helpers that XDP lacks, to refuse by name. The verifier refuses the rest.
const SKB_ONLY: [(u32, &str); 24] = [
    (k::BPF_FUNC_l3_csum_replace, "l3_csum_replace"),
    (k::BPF_FUNC_l4_csum_replace, "l4_csum_replace"),
    (k::BPF_FUNC_clone_redirect, "clone_redirect"),
    (k::BPF_FUNC_get_cgroup_classid, "get_cgroup_classid"),
    (k::BPF_FUNC_skb_vlan_push, "skb_vlan_push"),
    (k::BPF_FUNC_skb_vlan_pop, "skb_vlan_pop"),
    (k::BPF_FUNC_skb_get_tunnel_key, "skb_get_tunnel_key"),
    (k::BPF_FUNC_skb_set_tunnel_key, "skb_set_tunnel_key"),
    (k::BPF_FUNC_skb_change_proto, "skb_change_proto"),
    (k::BPF_FUNC_skb_change_type, "skb_change_type"),
    (k::BPF_FUNC_skb_change_tail, "skb_change_tail"),
    (k::BPF_FUNC_skb_change_head, "skb_change_head"),
    (k::BPF_FUNC_skb_adjust_room, "skb_adjust_room"),
    (
        k::BPF_FUNC_skb_load_bytes_relative,
        "skb_load_bytes_relative",
    ),
    (k::BPF_FUNC_skb_ecn_set_ce, "skb_ecn_set_ce"),
    (k::BPF_FUNC_get_hash_recalc, "get_hash_recalc"),
    (k::BPF_FUNC_set_hash, "set_hash"),
    (k::BPF_FUNC_csum_update, "csum_update"),
    (k::BPF_FUNC_csum_level, "csum_level"),
    (k::BPF_FUNC_get_socket_cookie, "get_socket_cookie"),
    (k::BPF_FUNC_get_socket_uid, "get_socket_uid"),
    (k::BPF_FUNC_sk_assign, "sk_assign"),
    (k::BPF_FUNC_redirect_neigh, "redirect_neigh"),
    (k::BPF_FUNC_redirect_peer, "redirect_peer"),
];

const PROTOCOL: &str = "skb->protocol is read from the Ethernet header at XDP, where a VLAN tag \
    is still in the frame";
const BYTES: &str = "bpf_skb_load_bytes and bpf_skb_store_bytes become their XDP twins, which \
    fail with EINVAL, not EFAULT";
const REDIRECT: &str = "bpf_redirect calls the target's driver at XDP; tc goes through its qdisc";
const PULL: &str = "bpf_skb_pull_data does nothing at XDP, where the kernel has linearized the skb";

/// A program rewritten for XDP. It still returns tc's verdicts.
#[derive(Debug)]
pub struct Translation {
    pub code: Code,
    /// What costs or means something else there.
    pub caveats: BTreeSet<&'static str>,
}

pub fn translate(code: &Code, symbols: &Symbols) -> Result<Translation, Refusal> {
    let flow = Dataflow::of(code)?;
    let mut caveats = BTreeSet::new();
    let mut functions = Vec::new();
    for (index, function) in code.functions.iter().enumerate() {
        let spare = flow.spare_slots(index);
        let mut pass = Pass {
            symbols,
            caveats: &mut caveats,
            spare,
            spills: false,
        };
        let edited = function.edit(|at, op| pass.edit(op, flow.regs(index, at)))?;
        functions.push(if pass.spills {
            with_saved_registers_set(edited)
        } else {
            edited
        });
    }
    Ok(Translation {
        code: Code { functions },
        caveats,
    })
}

struct Pass<'a> {
    symbols: &'a Symbols,
    caveats: &'a mut BTreeSet<&'static str>,
    spare: Option<[i16; 2]>,
    spills: bool,
}

impl Pass<'_> {
    fn edit(&mut self, op: &Op, regs: &[Value; 11]) -> Result<Edit, Refusal> {
        if let Some(offset) = Dataflow::context_field(regs, op)? {
            return self.field(op, offset).map(Edit::Replace);
        }
        if op.class() == k::BPF_LD && !op.is_wide() {
            return Err(absent(op, "the LD_ABS and LD_IND instructions"));
        }
        if op.is_kfunc_call() {
            let name = self.symbols.kfunc_name(op).unwrap_or_default();
            if name.contains("skb") || name == "bpf_throw" {
                return Err(absent(op, name));
            }
        }
        match op.helper() {
            Some(id) => self.helper(op, id, regs),
            None => Ok(Edit::Keep),
        }
    }

    fn field(&mut self, op: &Op, offset: i64) -> Result<Vec<Op>, Refusal> {
        let name = FIELDS
            .split_whitespace()
            .nth(offset as usize / 4)
            .unwrap_or("?");
        if op.class() != k::BPF_LDX {
            return Err(absent(op, &format!("writing skb->{name}")));
        }
        let read = |dst, off| op::load(k::BPF_W, dst, op.src, off);
        let mut free = (R6..=R9).filter(|reg| ![op.dst, op.src].contains(reg));
        let [a, b] = std::array::from_fn(|_| free.next().expect("two of four registers are free"));
        let body = match (offset as i16, op.width()) {
            (sk_buff::DATA, 4) => return Ok(vec![read(op.dst, xdp_md::DATA)]),
            (sk_buff::DATA_END, 4) => return Ok(vec![read(op.dst, xdp_md::DATA_END)]),
            (sk_buff::DATA_META, 4) => return Ok(vec![read(op.dst, xdp_md::DATA_META)]),
            (sk_buff::IFINDEX | sk_buff::INGRESS_IFINDEX, 4) => {
                return Ok(vec![read(op.dst, xdp_md::INGRESS_IFINDEX)]);
            }
            (sk_buff::LEN, width @ (2 | 4)) => vec![
                read(a, xdp_md::DATA),
                read(op.dst, xdp_md::DATA_END),
                op::alu(k::BPF_SUB, op.dst, a),
                match width {
                    2 => op::alu_imm(k::BPF_AND, op.dst, 0xffff),
                    _ => op::mov32(op.dst, op.dst),
                },
            ],
            (sk_buff::PROTOCOL, 2 | 4) => {
                self.caveats.insert(PROTOCOL);
                vec![
                    read(a, xdp_md::DATA),
                    read(b, xdp_md::DATA_END),
                    op::alu_imm(k::BPF_ADD, a, 14),
                    op::set(op.dst, 0),
                    op::jump_if_above(a, b, 6),
                    op::load(k::BPF_H, op.dst, a, -2),
                ]
            }
            _ => return Err(absent(op, &format!("skb->{name}"))),
        };
        let full = || Refusal::at(op, format!("the stack has no room to work out skb->{name}"));
        self.spills = true;
        Ok(borrowing([a, b], self.spare.ok_or_else(full)?, body))
    }

    fn helper(&mut self, op: &Op, id: u32, regs: &[Value; 11]) -> Result<Edit, Refusal> {
        let no_flags = |reg: usize, name| match regs[reg] {
            Value::Constant(0) => Ok(()),
            _ => Err(absent(op, &format!("{name} with flags"))),
        };
        let (caveat, ops) = match id {
            k::BPF_FUNC_skb_load_bytes => {
                (BYTES, vec![op::call_helper(k::BPF_FUNC_xdp_load_bytes)])
            }
            k::BPF_FUNC_skb_store_bytes => {
                no_flags(5, "bpf_skb_store_bytes")?;
                (BYTES, vec![op::call_helper(k::BPF_FUNC_xdp_store_bytes)])
            }
            k::BPF_FUNC_skb_pull_data => (PULL, vec![op::set(R0, 0)]),
            k::BPF_FUNC_redirect => {
                no_flags(2, "bpf_redirect")?;
                let result = op::translate(R0, R1, &[(xdp::REDIRECT, tc::REDIRECT)], tc::SHOT);
                (REDIRECT, op::concat([vec![*op, op::mov(R1, R0)], result]))
            }
            _ => {
                if let Some((_, name)) = SKB_ONLY.iter().find(|(known, _)| *known == id) {
                    return Err(absent(op, &format!("bpf_{name}")));
                }
                return Ok(Edit::Keep);
            }
        };
        self.caveats.insert(caveat);
        Ok(Edit::Replace(ops))
    }
}

fn absent(op: &Op, what: &str) -> Refusal {
    Refusal::at(op, format!("XDP has no counterpart to {what}"))
}
