//! Tries rows against their schemas, and sends nothing.

use std::collections::BTreeMap;

use outbox_crds::{Pipeline, Problem, Reason};
use outbox_model::{Row, StreamColumn, Table};
use outbox_records::{Mapper, Origin, name_event};
use outbox_schemas::Output;
use outbox_wire::{
    Frame,
    pgoutput::{self, Encoding},
};

use super::fetch::{self, Version};
use crate::ports::SchemaRegistry;

struct Tried {
    version: Result<Version, Problem>,
    rows: usize,
    misfits: usize,
    first_misfit: Option<String>,
}

pub struct Trial<'t, R> {
    pipeline: &'t Pipeline,
    registry: &'t R,
    subjects: BTreeMap<String, Tried>,
}

impl<'t, R: SchemaRegistry> Trial<'t, R> {
    pub fn new(pipeline: &'t Pipeline, registry: &'t R) -> Self {
        Self { pipeline, registry, subjects: BTreeMap::new() }
    }

    /// `rows` are `DataRow` messages that begin with the columns that the stream carries.
    pub async fn try_rows(&mut self, table: &Table, rows: &[Frame]) -> Result<(), Problem> {
        let spec = &self.pipeline.spec.record;
        let mut mapper = Mapper::new(spec, &StreamColumn::all(table), Some(table))?;
        let (pinned, mut cells, mut out) = (spec.pinned_version()?, Vec::new(), Output::default());
        for frame in rows.iter().filter(|frame| frame.oversize().is_none()) {
            pgoutput::split(Encoding::DataRow, frame.body(), &mut cells);
            let row = Row { bytes: frame.body(), cells: &cells };
            let Ok(record) = mapper.map(row, Origin::Table { resend: None }) else { continue };
            let Some((subject, json)) = record.subject.zip(record.value) else { continue };
            if !self.subjects.contains_key(subject) {
                let version = match fetch::version(self.registry, (subject, pinned), |_| None).await
                {
                    Err(problem) if problem.reason == Reason::RegistryUnreachable => {
                        return Err(problem);
                    }
                    version => version,
                };
                let tried = Tried { version, rows: 0, misfits: 0, first_misfit: None };
                self.subjects.insert(subject.into(), tried);
            }
            let Some(tried) = self.subjects.get_mut(subject) else { continue };
            tried.rows += 1;
            if let Ok(Err(why)) =
                tried.version.as_ref().map(|it| it.encode(subject, json, &mut out))
            {
                tried.misfits += 1;
                tried
                    .first_misfit
                    .get_or_insert_with(|| format!("{} {why}", name_event(record.id)));
            }
        }
        Ok(())
    }

    /// For each subject, that its rows fit or what is wrong.
    pub fn findings(self) -> impl Iterator<Item = Result<String, Problem>> {
        self.subjects.into_iter().map(|(subject, Tried { version, rows, misfits, first_misfit })| {
            let number = version?.number;
            let Some(first) = first_misfit else {
                return Ok(format!("Recent rows that fit version {number} of the subject {subject:?}: {rows} of {rows}."));
            };
            let cause = format!("{first}. Recent rows of that subject that do not fit: {misfits} of {rows}");
            Err(Problem::new(Reason::BadEvent, cause)
                .with_remedy("Register a version that such events fit, or correct the application."))
        })
    }
}
