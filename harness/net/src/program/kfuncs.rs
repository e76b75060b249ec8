//! Resolves an object's kfuncs against the BTF of the kernel and its modules.

use std::collections::BTreeMap;
use std::os::fd::{AsRawFd, OwnedFd};

use anyhow::Result;
use libbpf_rs::btf::BtfKind;

use crate::sys::bpf;
use hookbench_rewrite::btf::Btf;
use hookbench_rewrite::bytecode::{Bytecode, KfuncId, ObjectSymbols};
use hookbench_rewrite::unlinked::without_flavour;
use hookbench_rewrite::{Object, elf};

#[derive(Default)]
pub struct Kfuncs {
    ids: BTreeMap<String, KfuncId>,
    /// The BTF of the modules that define some of them. The first has `fd_array` index 1.
    modules: Vec<(String, OwnedFd)>,
}

impl Kfuncs {
    pub fn of(object: &Object) -> Result<Self> {
        let names = elf::undefined_symbols(&object.bytes)?;
        let mut found = Self::default();
        if !names.is_empty() {
            let kernel = Btf::kernel()?;
            for name in names {
                let name = without_flavour(&name);
                if let Some(id) = found.locate(&kernel, name)? {
                    found.ids.insert(name.into(), id);
                }
            }
        }
        Ok(found)
    }

    fn locate(&mut self, kernel: &Btf, name: &str) -> Result<Option<KfuncId>> {
        if let Some(id) = kernel.find(BtfKind::Func, name) {
            return Ok(Some((0, u32::from(id) as i32)));
        }
        for entry in std::fs::read_dir("/sys/kernel/btf")? {
            let module = entry?.file_name().to_string_lossy().into_owned();
            let id = (module != "vmlinux").then(|| kernel.module_function(&module, name));
            let Some(id) = id.flatten() else { continue };
            let known = self.modules.iter().position(|(known, _)| *known == module);
            let index = known.unwrap_or(self.modules.len());
            if known.is_none() {
                self.modules
                    .push((module.clone(), bpf::module_btf(&module)?));
            }
            return Ok(Some((index as i16 + 1, id as i32)));
        }
        Ok(None)
    }

    pub fn symbols(&self) -> ObjectSymbols {
        ObjectSymbols {
            kfuncs: self.ids.clone(),
            ..ObjectSymbols::default()
        }
    }

    /// libbpf's `fd_array` is private, so this points each call of a module's kfunc into ours.
    pub fn adopt(&self, code: &mut Bytecode) {
        let ops = code.functions.iter_mut().flat_map(|own| &mut own.ops);
        for op in ops.filter(|op| op.is_kfunc_call() && op.off != 0) {
            let is_callee = |&&(slot, id): &&KfuncId| slot != 0 && id == op.imm;
            let callee = self.ids.values().find(is_callee);
            op.off = callee.map_or(op.off, |(slot, _)| *slot);
        }
    }

    pub fn fd_array(&self) -> Vec<i32> {
        let vmlinux = self.modules.first().map(|_| 0);
        let modules = self.modules.iter().map(|(_, fd)| fd.as_raw_fd());
        vmlinux.into_iter().chain(modules).collect()
    }
}
