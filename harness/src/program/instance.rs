//! One program with maps of its own, rewritten for one hook.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::{AsFd, AsRawFd};

use anyhow::{Context, Result, ensure};
use libbpf_rs::{MapCore, MapFlags};
use libbpf_sys as k;

use super::elf::{self, TailCall};
use super::kfuncs::Kfuncs;
use super::linked::{Linked, Request};
use super::object::Role;
use super::presets::Presets;
use super::unlinked::shims;
use super::{BlockCounters, Selection, fill};
use crate::bytecode::frame::{Frame, Variant};
use crate::bytecode::{Code, Function, Symbols, Translation, coverage, passthrough, to_tc, to_xdp};
use crate::model::{Family, Form};
use crate::sys::bpf::{Load, Program};
use crate::sys::btf::Btf;
use crate::testbed::Netns;

pub struct Instance {
    pub linked: Linked,
    pub caveats: BTreeSet<&'static str>,
    /// The maps and globals of the presets that this version of the program lacks.
    pub not_set: Vec<String>,
    /// How it might drop or change a packet, unless it provably can't.
    pub harm: Option<&'static str>,
    written_for: Family,
    form: Form,
    reclassify: Option<Function>,
    entry: String,
    license: String,
    /// The entry function and its tail-call targets.
    codes: BTreeMap<String, Code>,
    tail_calls: Vec<TailCall>,
    kfuncs: Kfuncs,
    btf: Btf,
    /// The type given to functions that have none, and whether the others keep theirs.
    static_type: u32,
    keeps_own_btf: bool,
}

impl Instance {
    pub fn new(
        selection: &Selection,
        form: Form,
        presets: &Presets,
        netns: &Netns,
    ) -> Result<Self> {
        let instance = Self::rewritten(selection, form, presets, netns)?;
        instance.fill_program_arrays()?;
        Ok(instance)
    }

    /// An instance that counts the runs of each basic block.
    pub fn counting_blocks(
        selection: &Selection,
        form: Form,
        presets: &Presets,
        netns: &Netns,
    ) -> Result<(Self, BlockCounters)> {
        let mut instance = Self::rewritten(selection, form, presets, netns)?;
        let blocks: usize = instance.codes.values().map(coverage::blocks).sum();
        let counters = BlockCounters::new(blocks)?;
        let mut first = 0;
        for code in instance.codes.values_mut() {
            let counted = coverage::instrument(code, counters.fd(), first);
            first += coverage::blocks(code);
            *code = counted.map_err(|refusal| anyhow::anyhow!(refusal.reason))?;
        }
        instance.fill_program_arrays()?;
        Ok((instance, counters))
    }

    fn rewritten(
        selection: &Selection,
        form: Form,
        presets: &Presets,
        netns: &Netns,
    ) -> Result<Self> {
        let Selection {
            object,
            function: entry,
            written_for,
        } = selection;
        let mut tail_calls = elf::declared_tail_calls(&object.bytes)?;
        let is_callable = |name: &str| {
            object.entry(name).is_some_and(|entry| {
                entry.role == Role::Device(*written_for) || entry.is_of_either_family
            })
        };
        // An array of tc programs is no concern of the XDP program in the same file.
        tail_calls.retain(|call| is_callable(&call.function));
        for call in &presets.tail_calls {
            ensure!(
                is_callable(&call.function),
                "{} has no program {} for {entry} to tail-call",
                object.name,
                call.function
            );
            tail_calls.push(call.clone());
        }
        let mut functions: Vec<&str> = tail_calls
            .iter()
            .map(|call| call.function.as_str())
            .collect();
        functions.push(entry);
        let globals = presets.globals_for(object)?;
        let linked = Linked::new(
            object,
            &Request {
                functions: &functions,
                globals: globals.values,
                map_sizes: &presets.map_sizes,
                has_fixed_seeds: presets.has_fixed_seeds,
            },
        )?;
        let mut not_set = globals.missing;
        not_set.extend(netns.enter(|| fill::fill(&linked.maps, presets))?);

        let kfuncs = Kfuncs::of(object)?;
        let map_types = linked
            .maps
            .iter()
            .map(|map| (map.fd, map.handle.map_type().into()));
        let symbols = Symbols {
            map_types: map_types.collect(),
            kfuncs: kfuncs.ids.clone(),
        };
        let mut codes = BTreeMap::new();
        let mut caveats = BTreeSet::new();
        let mut harm = None;
        let mut reclassify = None;
        let is_xdp_at_tc = (*written_for, form.family()) == (Family::Xdp, Family::Tc);
        let shims = if is_xdp_at_tc {
            shims()?
        } else {
            BTreeMap::new()
        };
        let mut pending = vec![entry.as_str()];
        while let Some(name) = pending.pop() {
            if codes.contains_key(name) {
                continue;
            }
            let mut code = linked.code(name)?;
            kfuncs.adopt(&mut code);
            harm = harm.or(passthrough::possible_harm(&code, *written_for));
            // Only the arrays that this program can reach are worth translating.
            for call in &tail_calls {
                if code.uses_map(linked.map(&call.map)?.fd) {
                    pending.push(&call.function);
                }
            }
            let translation = match (written_for, form.family()) {
                (Family::Xdp, Family::Tc) => to_tc::translate(&code, &symbols, &shims),
                (Family::Tc, Family::Xdp) => to_xdp::translate(&code, &symbols),
                _ => Ok(Translation {
                    code,
                    caveats: [].into(),
                    needs_reclassifying: false,
                }),
            };
            let translation = translation.map_err(|refusal| linked.explain(&refusal))?;
            caveats.extend(translation.caveats);
            if translation.needs_reclassifying {
                reclassify = shims.get("reclassify").cloned();
            }
            codes.insert(name.to_string(), translation.code);
        }
        tail_calls.retain(|call| codes.contains_key(&call.function));

        let own = linked
            .btf
            .as_deref()
            .map(|bytes| btf_for(Btf::parse(bytes)?, form.family()));
        let keeps_own_btf = matches!(own, Some(Ok(_)));
        let (btf, static_type) = match own {
            Some(Ok(own)) => own,
            _ => btf_for(Btf::empty()?, form.family())?,
        };
        Ok(Self {
            linked,
            caveats,
            not_set,
            harm,
            written_for: *written_for,
            form,
            reclassify,
            entry: entry.clone(),
            license: object.license.clone(),
            codes,
            tail_calls,
            kfuncs,
            btf,
            static_type,
            keeps_own_btf,
        })
    }

    /// Tail-call targets get no frame: the entry's maps the verdict, exactly once.
    fn fill_program_arrays(&self) -> Result<()> {
        for TailCall {
            map,
            index,
            function,
        } in &self.tail_calls
        {
            let program = self.load_code(function, &self.codes[function])?;
            let fd = program.as_fd().as_raw_fd().to_ne_bytes();
            let updated =
                self.linked
                    .map(map)?
                    .handle
                    .update(&index.to_ne_bytes(), &fd, MapFlags::ANY);
            updated.with_context(|| format!("putting {function} in {map}[{index}]"))?;
        }
        Ok(())
    }

    pub fn load(&self, variant: Variant) -> Result<Program> {
        let frame = Frame {
            written_for: self.written_for,
            runs_at: self.form.family(),
            variant,
            reclassify: self.reclassify.as_ref(),
        };
        self.load_code(&self.entry, &frame.around(self.codes[&self.entry].clone()))
    }

    fn load_code(&self, name: &str, code: &Code) -> Result<Program> {
        let mut encoded = code
            .encode()
            .map_err(|refusal| self.linked.explain(&refusal))?;
        let functions = encoded.functions.iter().map(|(&at, own)| k::bpf_func_info {
            insn_off: at as u32,
            type_id: match own {
                Some(own) if self.keeps_own_btf => *own,
                _ => self.static_type,
            },
        });
        if !self.keeps_own_btf {
            encoded.lines.clear();
        }
        let lines = encoded.lines.iter().map(|(&at, line)| k::bpf_line_info {
            insn_off: at as u32,
            file_name_off: line.file,
            line_off: line.text,
            line_col: line.line_col,
        });
        let (program_type, attach_type, flags) = match self.form {
            Form::Xdp => (k::BPF_PROG_TYPE_XDP, k::BPF_XDP, 0),
            Form::XdpFrags => (k::BPF_PROG_TYPE_XDP, k::BPF_XDP, k::BPF_F_XDP_HAS_FRAGS),
            Form::Tc => (k::BPF_PROG_TYPE_SCHED_CLS, 0, 0),
        };
        let load = Load {
            program_type,
            attach_type,
            flags,
            name,
            license: &self.license,
            insns: bytemuck::cast_slice(&encoded.insns),
            btf: self.btf.fd(),
            functions: &functions.collect::<Vec<_>>(),
            lines: &lines.collect::<Vec<_>>(),
            fd_array: &self.kfuncs.fd_array(),
        };
        Program::load(&load).with_context(|| format!("loading {name} at {}", self.form.family()))
    }
}

/// Loads `btf` with the hook's context type in place of the other's: the verifier checks a
/// global function's argument by that name. Returns it with a type for functions that we add.
fn btf_for(mut btf: Btf, family: Family) -> Result<(Btf, u32)> {
    match family {
        Family::Xdp => btf.rename(k::BTF_KIND_STRUCT, "__sk_buff", "xdp_md")?,
        Family::Tc => btf.rename(k::BTF_KIND_STRUCT, "xdp_md", "__sk_buff")?,
    }
    let static_type = btf.add_static_function("hookbench")?;
    btf.load()?;
    Ok((btf, static_type))
}
