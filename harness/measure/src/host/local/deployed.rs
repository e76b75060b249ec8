//! An instance of a program, with its counters and the reader of its events.

use anyhow::{Context, Result};

use hookbench_net::program::events::EventReader;
use hookbench_net::program::{BlockCounters, CallCounters, Instance, ProgramConfig};
use hookbench_net::testbed::Netns;
use hookbench_record::model::{Form, PassKind};
use hookbench_record::{Coverage, Events, Warning};
use hookbench_rewrite::Selection;
use hookbench_rewrite::bytecode::calls::CountedCalls;

/// Fields drop in order: the reader uses the instance's maps.
pub struct Deployed {
    reader: Option<EventReader>,
    pub instance: Instance,
    pub warnings: Vec<Warning>,
    blocks: Option<BlockCounters>,
    calls: Option<CallCounters>,
}

impl Deployed {
    pub fn new(
        selection: &Selection,
        form: Form,
        config: &ProgramConfig,
        netns: &Netns,
        copy_for: Option<PassKind>,
    ) -> Result<Self> {
        let (instance, blocks, calls) = if copy_for == Some(PassKind::Coverage) {
            let (instance, blocks) = Instance::counting_blocks(selection, form, config, netns)?;
            (instance, Some(blocks), None)
        } else {
            let counted = match copy_for {
                Some(PassKind::Calls) => CountedCalls::Everything,
                _ => CountedCalls::LostEvents,
            };
            let (instance, calls) =
                Instance::counting_calls(selection, form, config, netns, counted)?;
            (instance, None, Some(calls))
        };
        let mut warnings: Vec<Warning> = instance.config_notes.warnings().collect();
        let reader = EventReader::start(&instance.linked).unwrap_or_else(|error| {
            let reason = format!("{error:#}");
            warnings.push(Warning::EventsUnread { reason });
            None
        });
        Ok(Self {
            reader,
            instance,
            warnings,
            blocks,
            calls,
        })
    }

    /// The basic blocks that have run since the last call.
    pub fn take_coverage(&self) -> Result<Coverage> {
        let counters = self.blocks.as_ref().context("blocks aren't counted")?;
        counters.take_coverage()
    }

    pub fn call_counters(&self) -> Result<&CallCounters> {
        self.calls.as_ref().context("calls aren't counted")
    }

    /// The events that were read and lost so far. `None` for a program that sends none.
    pub fn events(&self) -> Result<Option<Events>> {
        let Some(calls) = self.calls.as_ref().filter(|calls| calls.has_events()) else {
            return Ok(None);
        };
        Ok(Some(Events {
            read: self.reader.as_ref().map_or(0, EventReader::count),
            lost: calls.lost_events()?,
        }))
    }
}
