//! Translates a tc program for XDP, if it uses only those parts of the skb that XDP can provide.

use std::collections::BTreeSet;

use libbpf_sys as k;

use super::code::Edit;
use super::dataflow::{Dataflow, RegValue, context_field, require_unextended};
use super::op::{self, Op, Opcode, R0, R1, Reg, sk_buff, tc, xdp, xdp_md};
use super::scratch::Scratch;
use super::{Bytecode, ObjectSymbols, Position, Refusal};

/// The field of `struct __sk_buff` in each 32-bit word, for refusals.
const FIELDS: &str = "len pkt_type mark queue_mapping protocol vlan_present vlan_tci vlan_proto \
    priority ingress_ifindex ifindex tc_index cb cb cb cb cb hash tc_classid data data_end napi_id \
    family remote_ip4 local_ip4 remote_ip6 remote_ip6 remote_ip6 remote_ip6 local_ip6 local_ip6 \
    local_ip6 local_ip6 remote_port local_port data_meta flow_keys flow_keys tstamp tstamp wire_len \
    gso_segs sk sk gso_size tstamp_type hwtstamp hwtstamp";

/// Common helpers that XDP lacks, which are refused by name. The verifier rejects the others.
fn skb_only(helper: u32) -> Option<&'static str> {
    Some(match helper {
        k::BPF_FUNC_l3_csum_replace => "l3_csum_replace",
        k::BPF_FUNC_l4_csum_replace => "l4_csum_replace",
        k::BPF_FUNC_clone_redirect => "clone_redirect",
        k::BPF_FUNC_get_cgroup_classid => "get_cgroup_classid",
        k::BPF_FUNC_skb_vlan_push => "skb_vlan_push",
        k::BPF_FUNC_skb_vlan_pop => "skb_vlan_pop",
        k::BPF_FUNC_skb_get_tunnel_key => "skb_get_tunnel_key",
        k::BPF_FUNC_skb_set_tunnel_key => "skb_set_tunnel_key",
        k::BPF_FUNC_skb_change_proto => "skb_change_proto",
        k::BPF_FUNC_skb_change_type => "skb_change_type",
        k::BPF_FUNC_skb_change_tail => "skb_change_tail",
        k::BPF_FUNC_skb_change_head => "skb_change_head",
        k::BPF_FUNC_skb_adjust_room => "skb_adjust_room",
        k::BPF_FUNC_skb_load_bytes_relative => "skb_load_bytes_relative",
        k::BPF_FUNC_skb_ecn_set_ce => "skb_ecn_set_ce",
        k::BPF_FUNC_get_hash_recalc => "get_hash_recalc",
        k::BPF_FUNC_set_hash => "set_hash",
        k::BPF_FUNC_csum_update => "csum_update",
        k::BPF_FUNC_csum_level => "csum_level",
        k::BPF_FUNC_get_socket_cookie => "get_socket_cookie",
        k::BPF_FUNC_get_socket_uid => "get_socket_uid",
        k::BPF_FUNC_sk_assign => "sk_assign",
        k::BPF_FUNC_redirect_neigh => "redirect_neigh",
        k::BPF_FUNC_redirect_peer => "redirect_peer",
        _ => return None,
    })
}

const PROTOCOL: &str = "skb->protocol is read from the Ethernet header at XDP, where a VLAN tag \
    is still in the frame";
const BYTES: &str = "bpf_skb_load_bytes and bpf_skb_store_bytes become their XDP twins, which \
    fail with EINVAL, not EFAULT";
const REDIRECT: &str = "bpf_redirect calls the target's driver at XDP; tc goes through its qdisc";
const PULL: &str = "bpf_skb_pull_data does nothing at XDP, where the kernel has linearized the skb";

/// A program rewritten for XDP. It still returns tc's verdicts.
#[derive(Debug)]
pub struct Translation {
    pub code: Bytecode,
    /// How its cost or its meaning differs at XDP.
    pub caveats: BTreeSet<&'static str>,
}

pub fn translate(code: &Bytecode, symbols: &ObjectSymbols) -> Result<Translation, Refusal> {
    let flow = Dataflow::of(code)?;
    let mut caveats = BTreeSet::new();
    let mut scratch = Scratch::new(code, &flow);
    let edited = code.edit(|function, at, op| {
        let regs = flow.regs(function, at);
        if let Some(offset) = context_field(regs, op)? {
            return field(op, (function, at), offset, &mut scratch, &mut caveats)
                .map(Edit::Replace);
        }
        if let Opcode::LoadLegacy { .. } = op.opcode {
            return Err(absent(op, "the LD_ABS and LD_IND instructions"));
        }
        match symbols.kfunc_name(op) {
            Some(name) if name.contains("skb") || name == "bpf_throw" => Err(absent(op, name)),
            _ => helper(op, regs, &mut caveats),
        }
    })?;
    let code = scratch.finish(edited);
    Ok(Translation { code, caveats })
}

fn field(
    op: &Op,
    position: Position,
    offset: i16,
    scratch: &mut Scratch,
    caveats: &mut BTreeSet<&str>,
) -> Result<Vec<Op>, Refusal> {
    let name = FIELDS.split(' ').nth(offset as usize / 4).unwrap_or("?");
    if !op.is_load() {
        return Err(absent(op, &format!("writing skb->{name}")));
    }
    let read = |dst, off| op::load(k::BPF_W, dst, op.src, off);
    let pointer = |field| require_unextended(op).map(|()| vec![read(op.dst, field)]);
    let is_length = match (offset, op.width()) {
        (sk_buff::DATA, 4) => return pointer(xdp_md::DATA),
        (sk_buff::DATA_END, 4) => return pointer(xdp_md::DATA_END),
        (sk_buff::DATA_META, 4) => return pointer(xdp_md::DATA_META),
        (sk_buff::IFINDEX | sk_buff::INGRESS_IFINDEX, 4) => {
            let off = xdp_md::INGRESS_IFINDEX;
            return Ok(vec![Op { off, ..*op }]);
        }
        (sk_buff::LEN, 2 | 4) => true,
        (sk_buff::PROTOCOL, 2 | 4) => false,
        _ => return Err(absent(op, &format!("skb->{name}"))),
    };
    caveats.extend((!is_length).then_some(PROTOCOL));
    let compute = |[a, b]: [Reg; 2]| match is_length {
        true => vec![
            read(a, xdp_md::DATA),
            read(op.dst, xdp_md::DATA_END),
            op::alu(k::BPF_SUB, op.dst, a),
            match op.width() {
                2 => op::alu_imm(k::BPF_AND, op.dst, 0xffff),
                _ => op::mov32(op.dst, op.dst),
            },
        ],
        false => vec![
            read(a, xdp_md::DATA),
            read(b, xdp_md::DATA_END),
            op::alu_imm(k::BPF_ADD, a, 14),
            op::set(op.dst, 0),
            op::jump_if_reg(k::BPF_JGT, a, b, 6),
            op::load(k::BPF_H, op.dst, a, -2),
        ],
    };
    let purpose = format!("working out skb->{name}");
    let mut ops = scratch.with_two(position, &[op.dst, op.src], &purpose, compute)?;
    if op.opcode == Opcode::LoadSigned {
        ops.push(op::sign_extend(op.dst, 8 * op.width()));
    }
    Ok(ops)
}

fn helper(op: &Op, regs: &[RegValue; 11], caveats: &mut BTreeSet<&str>) -> Result<Edit, Refusal> {
    let Some(id) = op.helper() else {
        return Ok(Edit::Keep);
    };
    let no_flags = |reg: usize, name| match regs[reg] {
        RegValue::Constant(0) => Ok(()),
        _ => Err(absent(op, &format!("{name} with flags"))),
    };
    let (caveat, ops) = match id {
        k::BPF_FUNC_skb_load_bytes => (BYTES, vec![op::call_helper(k::BPF_FUNC_xdp_load_bytes)]),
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
        _ => match skb_only(id) {
            Some(name) => return Err(absent(op, &format!("bpf_{name}"))),
            None => return Ok(Edit::Keep),
        },
    };
    caveats.insert(caveat);
    Ok(Edit::Replace(ops))
}

fn absent(op: &Op, what: &str) -> Refusal {
    op.refuse(format!("XDP has no counterpart to {what}"))
}
