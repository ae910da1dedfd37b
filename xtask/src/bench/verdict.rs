//! Holds figures against their targets, and prints them.

use anyhow::{Result, ensure};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Target {
    /// The median may not exceed this, nor the worst run twice this.
    Typical(f64),
    /// No run may exceed this.
    Always(f64),
    /// The median may not exceed this. It is for runs so short that one alone is mostly noise.
    Median(f64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    Seconds,
    Milliseconds,
    Mebibytes,
    Megabytes,
    Millicores,
    Percent,
    Count,
}

/// One quantity over some runs. Less is better.
#[derive(Clone, Debug)]
pub struct Figure {
    pub name: String,
    pub unit: Unit,
    pub runs: Vec<f64>,
    /// A figure without one is there for comparison.
    pub target: Option<Target>,
}

/// What a suite found.
#[derive(Debug, Default)]
pub struct Findings {
    pub figures: Vec<Figure>,
    /// Paragraphs to print above the table.
    pub notes: Vec<String>,
}

/// The value below which this share of the values lies, if there are any.
pub fn quantile(values: &[f64], share: f64) -> Option<f64> {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    let rank = sorted.len().checked_sub(1)? as f64 * share;
    let (below, above) = (sorted[rank.floor() as usize], sorted[rank.ceil() as usize]);
    Some(below + (above - below) * rank.fract())
}

pub fn median(values: &[f64]) -> Option<f64> {
    quantile(values, 0.5)
}

impl Target {
    /// With no runs, nothing has been shown.
    fn is_met_by(self, runs: &[f64]) -> bool {
        let Some(median) = median(runs) else { return false };
        match self {
            Self::Typical(limit) => median <= limit && runs.iter().all(|run| *run <= 2.0 * limit),
            Self::Always(limit) => runs.iter().all(|run| *run <= limit),
            Self::Median(limit) => median <= limit,
        }
    }
}

impl Unit {
    fn show(self, value: Option<f64>) -> String {
        let Some(value) = value else { return "-".to_owned() };
        match self {
            Self::Seconds => format!("{value:.2} s"),
            Self::Milliseconds => format!("{value:.0} ms"),
            Self::Mebibytes => format!("{value:.1} MiB"),
            Self::Megabytes => format!("{value:.1} MB"),
            Self::Millicores => format!("{value:.1} m"),
            Self::Percent => format!("{value:.1} %"),
            Self::Count => format!("{value:.0}"),
        }
    }
}

impl Figure {
    fn is_missed(&self) -> bool {
        self.target.is_some_and(|target| !target.is_met_by(&self.runs))
    }

    fn row(&self, width: usize) -> String {
        let Self { name, unit, runs, target } = self;
        let [median, worst] = [0.5, 1.0].map(|share| unit.show(quantile(runs, share)));
        let show = |limit| unit.show(Some(limit));
        let target = match *target {
            None => return format!("{name:width$}{:>6}{median:>11}{worst:>11}", runs.len()),
            Some(Target::Typical(limit)) => format!("{}, worst {}", show(limit), show(2.0 * limit)),
            Some(Target::Always(limit)) => show(limit),
            Some(Target::Median(limit)) => format!("{}, for the median", show(limit)),
        };
        let verdict = if self.is_missed() { "MISSED" } else { "met" };
        format!("{name:width$}{:>6}{median:>11}{worst:>11}  {verdict:8}{target}", runs.len())
    }
}

impl Findings {
    pub fn add(&mut self, name: impl Into<String>, unit: Unit, runs: Vec<f64>, target: Option<Target>) {
        self.figures.push(Figure { name: name.into(), unit, runs, target });
    }

    pub fn render(&self) -> String {
        let width = self.figures.iter().map(|figure| figure.name.len()).max().unwrap_or_default();
        let head = format!("{:width$}{:>6}{:>11}{:>11}{:10}target", "", "runs", "median", "worst", "");
        let rows = self.figures.iter().map(|figure| figure.row(width));
        let table = [head].into_iter().chain(rows).collect::<Vec<_>>().join("\n");
        self.notes.iter().chain([&table]).map(|paragraph| format!("\n{paragraph}\n")).collect()
    }

    /// Fails if any target is missed.
    pub fn judge(&self) -> Result<()> {
        let missed: Vec<_> = self.figures.iter().filter(|it| it.is_missed()).map(|it| it.name.as_str()).collect();
        ensure!(missed.is_empty(), "missed the target for: {}", missed.join("; "));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_target_bounds_the_median_and_the_worst_run() {
        let cases: [(Target, &[f64], bool); 11] = [
            (Target::Typical(1.0), &[0.5, 1.0, 2.0], true),
            (Target::Typical(1.0), &[0.5, 1.5], true),
            (Target::Typical(1.0), &[0.5, 1.1, 1.1], false),
            (Target::Typical(1.0), &[2.1, 0.1, 0.1], false),
            (Target::Typical(1.0), &[0.1, 0.1, f64::NAN], false),
            (Target::Typical(1.0), &[], false),
            (Target::Always(0.0), &[0.0, 0.0], true),
            (Target::Always(0.0), &[0.0, 0.0, 1.0], false),
            (Target::Always(0.0), &[], false),
            (Target::Median(3.0), &[-9.0, 3.0, 20.0], true),
            (Target::Median(3.0), &[0.0, 4.0, 4.0], false),
        ];
        for (target, runs, met) in cases {
            assert_eq!(target.is_met_by(runs), met, "{target:?} by {runs:?}");
        }
    }

    #[test]
    fn each_figure_stands_beside_its_target_and_a_miss_fails() {
        let mut findings = Findings::default();
        findings.add("Killed", Unit::Seconds, vec![0.7, 0.5], Some(Target::Typical(0.8)));
        findings.add("  Other", Unit::Seconds, vec![7.5], None);
        findings.judge().unwrap();
        findings.add("Lost", Unit::Count, vec![0.0, 3.0, 0.0], Some(Target::Always(0.0)));
        assert_eq!(findings.judge().unwrap_err().to_string(), "missed the target for: Lost");
        let table = "
         runs     median      worst          target
Killed      2     0.60 s     0.70 s  met     0.80 s, worst 1.60 s
  Other     1     7.50 s     7.50 s
Lost        3          0          3  MISSED  0
";
        assert_eq!(findings.render(), table);
    }
}
