//! Adds the map and the constants of `export.h`, if the export's shims refer to them.

use std::mem::offset_of;

use anyhow::Result;
use hookbench_programs::layout::{HookbenchDevice, Scratch};
use libbpf_sys as k;
use object::write::{self, SymbolId, SymbolSection};
use object::{SectionKind, SymbolKind, SymbolScope};

use super::{Writer, new_symbol};
use crate::bytecode::shims;
use crate::declared::{DEVICE_SECTION, SCRATCH_MAP};
use crate::export::shims::{DEVICE_VARIABLE, GSO_VARIABLE, device_constants};
use hookbench_record::model::{DeviceTraits, HookDifference};

impl Writer<'_> {
    /// `id` is what the shims have in place of a descriptor.
    pub(super) fn runtime_symbol(&mut self, id: i32) -> Result<SymbolId> {
        if let Some(&known) = self.runtime_symbols.get(&id) {
            return Ok(known);
        }
        let symbol = match id {
            shims::SCRATCH_MAP => self.add_scratch_map(),
            shims::GSO_CONSTANT => self.add_gso_constant(),
            _ => self.add_device_constants(),
        }?;
        self.runtime_symbols.insert(id, symbol);
        Ok(symbol)
    }

    fn add_scratch_map(&mut self) -> Result<SymbolId> {
        let value_bytes = if self.manifest.has(HookDifference::RemovedBytes) {
            size_of::<Scratch>()
        } else {
            offset_of!(Scratch, headroom)
        };
        let fields = [
            (c"type", k::BPF_MAP_TYPE_PERCPU_ARRAY),
            (c"max_entries", 1),
            (c"key_size", size_of::<u32>() as u32),
            (c"value_size", value_bytes as u32),
        ];
        let of = self.btf.add_map_definition(&fields)?;
        let bytes = vec![0; fields.len() * size_of::<u64>()];
        self.add_variable((".maps", SectionKind::Data), SCRATCH_MAP, of, &bytes)
    }

    fn add_device_constants(&mut self) -> Result<SymbolId> {
        let fields = [
            (c"address", offset_of!(HookbenchDevice, strips_8021q) as u32),
            (c"strips_8021q", 1),
            (c"strips_8021ad", 1),
        ];
        let of = self.btf.add_constants(c"hookbench_device", &fields)?;
        let section = (DEVICE_SECTION, SectionKind::ReadOnlyData);
        let unknown = device_constants(DeviceTraits::default());
        self.add_variable(section, DEVICE_VARIABLE, of, bytemuck::bytes_of(&unknown))
    }

    fn add_gso_constant(&mut self) -> Result<SymbolId> {
        let of = self
            .btf
            .add_constants(c"hookbench_gso", &[(c"source", 1)])?;
        self.add_variable(
            (DEVICE_SECTION, SectionKind::ReadOnlyData),
            GSO_VARIABLE,
            of,
            &[0],
        )
    }

    fn add_variable(
        &mut self,
        (section_name, kind): (&str, SectionKind),
        name: &str,
        of: i32,
        bytes: &[u8],
    ) -> Result<SymbolId> {
        let (section, offset) = self.append(section_name, kind, bytes);
        let extent = [offset as u32, bytes.len() as u32];
        self.btf.add_var(section_name, name, of, extent)?;
        Ok(self.out.add_symbol(write::Symbol {
            value: offset,
            size: bytes.len() as u64,
            scope: SymbolScope::Dynamic,
            ..new_symbol(name, SymbolKind::Data, SymbolSection::Section(section))
        }))
    }
}
