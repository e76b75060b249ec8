//! Starts this host's ends of the traffic on a set-up for `run`.

use anyhow::Result;

use super::RunSetUp;
use crate::probe::scope;
use hookbench_net::traffic::{Flow, Place, Spec, xsk};
use hookbench_record::model::{PacketFilter, Receiver};

impl RunSetUp {
    pub(super) fn serve(&mut self, mut spec: Spec) -> Result<Spec> {
        self.flow = None;
        let mut flow = Flow::new(spec.lifetime);
        self.ports.fill_in(&mut spec, &self.link.testbed)?;
        if let Some(device) = self.link.testbed.destination() {
            let mut xsk_socket = None;
            if spec.case.receiver == Receiver::Xsk {
                let socket = xsk::Receiver::new(device, spec.case.framing())?;
                self.programs.deliver_to(&socket)?;
                xsk_socket = Some(socket);
            }
            flow.serve(
                &mut spec,
                Place {
                    device,
                    cpu: self.link.cpus.receiver,
                },
                xsk_socket,
            )?;
        }
        self.receiving_tasks = flow.tasks();
        self.flow = Some(flow);
        Ok(spec)
    }

    pub(super) fn drive(&mut self, spec: &Spec, filter: PacketFilter) -> Result<()> {
        let testbed = &self.link.testbed;
        let watched: Vec<_> = testbed
            .ends()
            .filter(|(side, _)| self.runs_program(*side))
            .collect();
        let mut scope = scope::of(&watched, filter)?;
        if testbed.is_loopback {
            scope = scope::sharing_a_device(scope, spec.addresses.receiver.port);
        }
        self.probe.watch(scope)?;
        if let Some(counter) = &mut self.counter {
            counter.watch(scope)?;
        }
        if let Some(queues) = &self.queues {
            queues.watch(testbed, self.link.cpus, filter)?;
        }
        if let Some(device) = testbed.origin()
            && let Some(flow) = &mut self.flow
        {
            flow.drive(
                spec,
                Place {
                    device,
                    cpu: self.link.cpus.sender,
                },
                testbed,
            )?;
        }
        Ok(())
    }
}
