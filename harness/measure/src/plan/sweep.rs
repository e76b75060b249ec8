//! Expands the options that hold lists into every combination of their values.

use anyhow::Result;

use hookbench_base::error::ensure_usage;

const MAX_CASES: usize = 256;

/// Combinations in order, with the option that was swept last changing fastest.
pub struct Sweep<C>(pub Vec<C>);

pub fn require_few_cases(count: usize) -> Result<()> {
    ensure_usage!(count <= MAX_CASES, "the sweep has over {MAX_CASES} cases");
    Ok(())
}

impl<C: Clone> Sweep<C> {
    /// Repeats each combination once for each distinct value. An empty list changes nothing.
    pub fn over<T: Clone + PartialEq>(
        &mut self,
        values: &[T],
        set: impl Fn(&mut C, T),
    ) -> Result<()> {
        if values.is_empty() {
            return Ok(());
        }
        let mut distinct: Vec<&T> = Vec::new();
        for value in values {
            if !distinct.contains(&value) {
                distinct.push(value);
            }
            require_few_cases(self.0.len() * distinct.len())?;
        }
        for combination in std::mem::take(&mut self.0) {
            for &value in &distinct {
                let mut varied = combination.clone();
                set(&mut varied, value.clone());
                self.0.push(varied);
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_option_changes_fastest_and_repeats_are_dropped() {
        let mut sweep = Sweep(vec![(0, 'x')]);
        sweep
            .over(&[1, 2, 1], |case, number| case.0 = number)
            .unwrap();
        sweep.over(&[], |case, letter| case.1 = letter).unwrap();
        sweep
            .over(&['a', 'b'], |case, letter| case.1 = letter)
            .unwrap();
        assert_eq!(sweep.0, [(1, 'a'), (1, 'b'), (2, 'a'), (2, 'b')]);
    }

    #[test]
    fn too_many_cases_are_refused() {
        let values: Vec<usize> = (0..17).collect();
        let mut sweep = Sweep(vec![0]);
        sweep.over(&values, |case, value| *case = value).unwrap();
        assert!(sweep.over(&values, |case, value| *case = value).is_err());
    }
}
