//! Attributes a sampled stack to a function, and to a line and a helper of the program.

use itertools::Itertools;

use hookbench_record::model::SourceLine;
use hookbench_record::{Code, Profile, StackFrame};

/// The function to which all the compiled code of the measured program belongs.
const PROGRAM: &str = "[program]";

#[derive(Debug, Clone)]
pub struct Attribution<'a> {
    /// Outermost frame first.
    pub stack: Vec<&'a StackFrame>,
    /// The one that was running. What our own counter calls is the counter's, not the kernel's.
    pub function: &'a str,
    /// The line that was running or had called a helper. `None` outside the program.
    pub code: Option<&'a Code>,
    /// The helper or kfunc that the program was in.
    pub helper: Option<&'a str>,
}

impl<'a> Attribution<'a> {
    pub fn of(stack: Vec<&'a StackFrame>) -> Self {
        let sites = stack.iter().enumerate().rev();
        let mut sites = sites.filter_map(|(depth, frame)| match frame {
            StackFrame::Program(site) => Some((depth, site)),
            StackFrame::Function(_) => None,
        });
        let innermost = sites.clone().next();
        // What stands in for a helper at the other hook belongs to the line that calls it.
        let on_a_line = sites.find(|(_, site)| site.code != Code::Rewrite);
        let helper = innermost.and_then(|(depth, site)| {
            let callee = stack.get(depth + 1).map(|callee| function_of(callee));
            // Any other function on top of a program's code is an interrupt's, or a thunk.
            let kfunc = callee.filter(|name| name.starts_with("bpf_"));
            site.helper.as_deref().or(kfunc)
        });
        let is_counting = stack.iter().any(|frame| match frame {
            StackFrame::Function(name) => name == Profile::COUNTER,
            StackFrame::Program(site) => site.code == Code::Counter,
        });
        let function = match stack.last() {
            _ if is_counting => Profile::COUNTER,
            last => last.map_or(PROGRAM, |frame| function_of(frame)),
        };
        Self {
            function,
            code: on_a_line.or(innermost).map(|(_, site)| &site.code),
            helper: helper.filter(|_| !is_counting),
            stack,
        }
    }

    pub fn line(&self) -> Option<&'a SourceLine> {
        match self.code? {
            Code::Line(line) => Some(line),
            _ => None,
        }
    }

    pub fn is_under(&self, function: &str) -> bool {
        self.stack.iter().any(|frame| match frame {
            StackFrame::Function(name) => name == function,
            StackFrame::Program(site) => site.function == function,
        })
    }

    /// The stack as a flame graph takes it. The program's frames have its own names.
    pub fn folded(&self) -> String {
        let mut names: Vec<String> = Vec::new();
        let is_own = |frame: &&StackFrame| matches!(frame, StackFrame::Program(site) if site.code != Code::Rewrite);
        let own_code = self.stack.iter().position(is_own).unwrap_or(0);
        for (depth, frame) in self.stack.iter().enumerate() {
            match frame {
                // The rewrite's wrapper calls the program, whose cost is not the rewrite's.
                StackFrame::Program(_) if depth < own_code => {}
                // A helper's function mostly has the helper's name.
                StackFrame::Function(name) if names.last() == Some(name) => {}
                StackFrame::Function(name) => names.push(name.clone()),
                StackFrame::Program(site) => {
                    names.extend([site.function.clone(), site.code.place()]);
                    names.extend(site.helper.clone());
                }
            }
        }
        names.iter().map(|name| name.replace(';', ",")).join(";")
    }
}

fn function_of(frame: &StackFrame) -> &str {
    match frame {
        StackFrame::Function(name) => name,
        StackFrame::Program(_) => PROGRAM,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use hookbench_record::Site;

    #[test]
    fn the_programs_own_code_is_not_shown_under_the_rewrite() {
        let site = |function: &str, code| {
            StackFrame::Program(Site {
                function: function.into(),
                code,
                helper: None,
            })
        };
        let stack = [site("wrapper", Code::Rewrite), site("filter", Code::NoLine)];
        assert_eq!(
            Attribution::of(stack.iter().collect()).folded(),
            "filter;[no line]"
        );
        assert_eq!(
            Attribution::of(vec![&stack[0]]).folded(),
            "wrapper;[rewrite]"
        );
    }

    #[test]
    fn what_the_counter_calls_is_neither_the_kernels_cost_nor_the_programs() {
        let function = |name: &str| StackFrame::Function(name.into());
        let in_the_prologue = StackFrame::Program(Site {
            function: "pass".into(),
            code: Code::Counter,
            helper: Some("bpf_probe_read_kernel".into()),
        });
        for counter in [function(Profile::COUNTER), in_the_prologue] {
            let stack = [function("rx"), counter, function("bpf_probe_read_kernel")];
            let found = Attribution::of(stack.iter().collect());
            assert_eq!((found.function, found.helper), (Profile::COUNTER, None));
        }
    }
}
