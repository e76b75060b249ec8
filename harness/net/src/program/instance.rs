//! One program with maps of its own, in the form for one hook.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::{AsFd, AsRawFd};

use anyhow::{Context, Result, ensure};
use libbpf_rs::btf::BtfKind;
use libbpf_rs::{MapCore, MapFlags};
use libbpf_sys as k;

use super::kfuncs::Kfuncs;
use super::linked::{ExistingMaps, Linked, Request};
use super::presets::{Presets, Remarks};
use super::written::Written;
use super::{BlockCounters, CallCounters, Trace, fill};
use crate::sys::bpf::{Load, Program, Rejection};
use crate::testbed::Netns;
use hookbench_record::model::{Family, Form, HookDifference, Pull};
use hookbench_rewrite::Selection;
use hookbench_rewrite::btf::Btf;
use hookbench_rewrite::bytecode::adapter::{self, Margins};
use hookbench_rewrite::bytecode::calls::{self, Counted};
use hookbench_rewrite::bytecode::frame::{Frame, Returns, Variant};
use hookbench_rewrite::bytecode::steady::StandIns;
use hookbench_rewrite::bytecode::trace::Detail;
use hookbench_rewrite::bytecode::{
    Code, Encoded, Refusal, Symbols, coverage, marks, op, passthrough, to_xdp,
};
use hookbench_rewrite::declared::DEVICE_SECTION;
use hookbench_rewrite::elf::TailCall;
use hookbench_rewrite::export::{self, Options};

/// The name of the functions that we add. Every instance's BTF has it, and no other program's.
pub const ADDED_FUNCTION: &str = "hookbench";

pub struct Instance {
    pub linked: Linked,
    /// Of a rewrite for XDP, and of one for tc.
    pub caveats: BTreeSet<&'static str>,
    pub differences: Vec<HookDifference>,
    pub presets: Remarks,
    /// How it might drop or change a packet, unless it provably can't.
    pub harm: Option<&'static str>,
    returns: Returns,
    margins: Margins,
    form: Form,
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

    /// An export as its file has it, with these maps in place of new ones. Those are left as they are.
    pub fn using(
        existing: &ExistingMaps,
        export: &Selection,
        presets: &Presets,
        netns: &Netns,
    ) -> Result<Self> {
        let instance = Self::linked(export, Form::Tc(Pull::Needed), presets, netns, existing)?;
        instance.fill_program_arrays()?;
        Ok(instance)
    }

    /// Gives those maps their part of the presets.
    pub fn set_in_existing(
        &self,
        export: &Selection,
        presets: &Presets,
        existing: &ExistingMaps,
    ) -> Result<Written> {
        let mut written = Written::default();
        written.set_globals(&export.object, presets, existing)?;
        fill::fill_existing(&self.linked.maps, presets, existing, &mut written)?;
        Ok(written)
    }

    /// An instance that counts the runs of each basic block.
    pub fn counting_blocks(
        selection: &Selection,
        form: Form,
        presets: &Presets,
        netns: &Netns,
    ) -> Result<(Self, BlockCounters)> {
        let mut instance = Self::rewritten(selection, form, presets, netns)?;
        let margins_of = |name: &str| {
            if name == instance.entry {
                instance.margins
            } else {
                Margins::default()
            }
        };
        let codes = instance.codes.iter();
        let blocks = codes.map(|(name, code)| coverage::blocks(code, margins_of(name)));
        let counters = BlockCounters::new(blocks.sum())?;
        let mut first = 0;
        for (name, code) in &mut instance.codes {
            let counted = coverage::instrument(code, margins_of(name), counters.fd(), first);
            first += coverage::blocks(code, margins_of(name));
            *code = counted.map_err(|refusal| anyhow::anyhow!(refusal.reason))?;
        }
        instance.margins = Margins::default();
        instance.fill_program_arrays()?;
        Ok((instance, counters))
    }

    /// An instance that counts its lookups, events and the like, or only the events that it loses.
    pub fn counting_calls(
        selection: &Selection,
        form: Form,
        presets: &Presets,
        netns: &Netns,
        counted: Counted,
    ) -> Result<(Self, CallCounters)> {
        let mut instance = Self::rewritten(selection, form, presets, netns)?;
        let mut counters = CallCounters::new(&instance.linked.maps)?;
        let maps = instance.linked.maps.iter();
        let symbols = Symbols {
            map_types: maps.map(|map| (map.fd, map.shape.map_type)).collect(),
            kfuncs: instance.kfuncs.ids.clone(),
            ..Symbols::default()
        };
        let mut counter = calls::Counter {
            fd: counters.map.as_fd().as_raw_fd(),
            counted,
            symbols: &symbols,
            present: BTreeSet::new(),
        };
        for (name, code) in &mut instance.codes {
            let is_entry = *name == instance.entry;
            let margins = if is_entry {
                instance.margins
            } else {
                Margins::default()
            };
            *code = counter
                .instrument(code, margins)
                .map_err(|refusal| instance.linked.explain(&refusal))?;
            if is_entry && counted == Counted::Everything {
                counter.count_runs(&mut code.functions[0]);
                instance.margins = Margins::default();
            }
        }
        counters.present = counter.present;
        instance.fill_program_arrays()?;
        Ok((instance, counters))
    }

    /// An instance for `check`. With a `detail`, it writes down its way.
    pub fn steadied(
        selection: &Selection,
        form: Form,
        presets: &Presets,
        netns: &Netns,
        stand_ins: StandIns,
        detail: Option<Detail>,
    ) -> Result<(Self, Trace)> {
        let mut instance = Self::rewritten(selection, form, presets, netns)?;
        let mut trace = Trace::new()?;
        let mut tracer = detail.map(|detail| trace.tracer(&instance.linked, detail));
        for code in instance.codes.values_mut() {
            let traced = match &mut tracer {
                Some(tracer) => tracer.instrument(code),
                None => Ok(code.clone()),
            };
            let steadied = traced.and_then(|code| stand_ins.apply(&code));
            *code = steadied.map_err(|refusal| instance.linked.explain(&refusal))?;
        }
        if let Some(tracer) = tracer {
            trace.set_sites(
                tracer.sites,
                instance.keeps_own_btf.then_some(&instance.btf),
            );
        }
        instance.margins = Margins::default();
        instance.fill_program_arrays()?;
        Ok((instance, trace))
    }

    /// Whether it, or a program that it may tail-call, calls this helper.
    pub fn calls_helper(&self, id: u32) -> bool {
        self.codes.values().any(|code| code.calls_helper(id))
    }

    fn rewritten(
        selection: &Selection,
        form: Form,
        presets: &Presets,
        netns: &Netns,
    ) -> Result<Self> {
        if let (Family::Xdp, Form::Tc(pull)) = (selection.written_for, form) {
            return Self::exported(selection, pull, presets, netns);
        }
        let form = match form {
            Form::Xdp if selection.takes_fragments() => Form::XdpFrags,
            form => form,
        };
        let mut instance = Self::linked(selection, form, presets, netns, &ExistingMaps::new())?;
        let mut codes = instance.codes.values();
        instance.harm =
            codes.find_map(|code| passthrough::possible_harm(code, selection.written_for));
        match (selection.written_for, form) {
            (Family::Tc, Form::Xdp | Form::XdpFrags) => instance.rewrite_for_xdp()?,
            (_, Form::Tc(Pull::Everything)) => instance.pull_first()?,
            _ => {}
        }
        Ok(instance)
    }

    /// Links the very object that `export` would write.
    fn exported(
        selection: &Selection,
        pull: Pull,
        presets: &Presets,
        netns: &Netns,
    ) -> Result<Self> {
        let export = export::for_tc(selection, Options::pulling(pull))?;
        let slots = [selection.declared_tail_calls()?, presets.tail_calls.clone()].concat();
        export.require_stages(&selection.function, &slots)?;
        let exported = export.selection(selection)?;
        // What was left out can't be reached from the entry.
        let mut presets = presets.clone();
        presets.tail_calls.retain(|call| {
            let mut left_out = export.left_out.iter();
            !left_out.any(|(name, _)| *name == call.function)
                || !selection.can_tail_call(&call.function)
        });
        Ok(Self {
            differences: export.survey.differences.into_keys().collect(),
            harm: export.harm,
            returns: Returns::MarkedCodes,
            margins: export.margins,
            ..Self::linked(
                &exported,
                Form::Tc(pull),
                &presets,
                netns,
                &ExistingMaps::new(),
            )?
        })
    }

    /// With the code as its file has it.
    fn linked(
        selection: &Selection,
        form: Form,
        presets: &Presets,
        netns: &Netns,
        existing: &ExistingMaps,
    ) -> Result<Self> {
        let mut object = selection.object.clone();
        let device = export::device_constants(presets.device);
        object.overwrite(DEVICE_SECTION, 0, bytemuck::bytes_of(&device))?;
        let (object, entry) = (&object, &selection.function);
        let mut tail_calls = selection.declared_tail_calls()?;
        for call in &presets.tail_calls {
            ensure!(
                selection.can_tail_call(&call.function),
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
                existing: Some(existing),
            },
        )?;
        let mut remarks = globals.remarks;
        remarks.add(netns.enter(|| fill::fill(&linked.maps, presets, existing))?);

        let kfuncs = Kfuncs::of(object)?;
        let mut codes = BTreeMap::new();
        let mut pending = vec![entry.as_str()];
        while let Some(name) = pending.pop() {
            if codes.contains_key(name) {
                continue;
            }
            let mut code = linked.code(name)?;
            kfuncs.adopt(&mut code);
            // Only the arrays that this program can reach are filled.
            for call in &tail_calls {
                if code.uses_map(linked.map(&call.map)?.fd) {
                    pending.push(&call.function);
                }
            }
            codes.insert(name.to_string(), code);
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
            caveats: BTreeSet::new(),
            differences: Vec::new(),
            presets: remarks,
            harm: None,
            returns: Returns::Codes(selection.written_for),
            margins: Margins::default(),
            form,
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

    fn rewrite_for_xdp(&mut self) -> Result<()> {
        let symbols = Symbols {
            kfuncs: self.kfuncs.ids.clone(),
            ..Symbols::default()
        };
        for code in self.codes.values_mut() {
            let translation = to_xdp::translate(code, &symbols);
            let translation = translation.map_err(|refusal| self.linked.explain(&refusal))?;
            self.caveats.extend(translation.caveats);
            *code = translation.code;
        }
        Ok(())
    }

    fn pull_first(&mut self) -> Result<()> {
        let pull = adapter::pull(adapter::Pulled::always(adapter::WHOLE_PACKET));
        (self.margins.pull, self.margins.before) = (pull.len(), pull.len());
        let code = self
            .codes
            .get_mut(&self.entry)
            .context("the entry is gone")?;
        let ops = &mut code.functions[0].ops;
        *ops = op::concat([pull, std::mem::take(ops)]);
        Ok(())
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
            returns: self.returns,
            runs_at: self.form.family(),
            pull_ops: self.margins.pull,
            variant,
        };
        self.load_code(&self.entry, &frame.around(self.codes[&self.entry].clone()))
    }

    fn load_code(&self, name: &str, code: &Code) -> Result<Program> {
        let mut encoded = code
            .with_far_jumps_bridged()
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
        let lines = marks::marked_lines(&encoded).into_iter();
        let lines = lines.map(|(at, line)| k::bpf_line_info {
            insn_off: at as u32,
            file_name_off: line.file,
            line_off: line.text,
            line_col: line.line_col,
        });
        let (program_type, attach_type, flags) = match self.form {
            Form::Xdp => (k::BPF_PROG_TYPE_XDP, k::BPF_XDP, 0),
            Form::XdpFrags => (k::BPF_PROG_TYPE_XDP, k::BPF_XDP, k::BPF_F_XDP_HAS_FRAGS),
            Form::Tc(_) => (k::BPF_PROG_TYPE_SCHED_CLS, 0, 0),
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
        Program::load(&load).map_err(|error| {
            let what = format!("loading {name} at {}", self.form.family());
            self.with_line(error, what, &encoded)
        })
    }

    /// Adds the source line at which the verifier gave up, if it did.
    fn with_line(&self, error: anyhow::Error, what: String, encoded: &Encoded) -> anyhow::Error {
        let last_insn = error.downcast_ref().and_then(Rejection::last_insn);
        match last_insn.and_then(|at| encoded.lines.range(..=at).next_back()) {
            Some((_, &line)) => error.context(self.linked.explain(&Refusal {
                reason: what,
                line: Some(line),
            })),
            None => error.context(what),
        }
    }
}

/// Loads `btf`, at XDP with that hook's context type in place of tc's: the verifier checks a
/// global function's argument by that name. Returns it with a type for functions that we add.
fn btf_for(mut btf: Btf, family: Family) -> Result<(Btf, u32)> {
    if family == Family::Xdp {
        btf.rename(BtfKind::Struct, "__sk_buff", "xdp_md")?;
    }
    let static_type = btf.add_static_function(ADDED_FUNCTION)?;
    btf.load()?;
    Ok((btf, static_type))
}
