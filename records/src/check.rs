//! Whether `spec.record` can be followed, by itself and on a table.

use outbox_crds::{Pipeline, Problem, Reason, spec::RecordSpec};
use outbox_debezium::{ColumnType, Mapping};
use outbox_model::{Column, StreamColumn, Table};

use crate::{Layout, Mapper, Part, screen::refuse_large_object};

/// Checks all of the spec that needs no database.
pub fn check(pipeline: &Pipeline) -> Result<(), Problem> {
    pipeline.check()?;
    match Mapping::of(&pipeline.spec.record)? {
        Some(mapping) => pipeline.table.iter().try_for_each(|table| mapping.require_routed(table)),
        None => Layout::resolve(&pipeline.spec.record, |_| false).map(drop),
    }
}

/// `spec` on `table`, with the defaults in force.
pub fn resolve(spec: &RecordSpec, table: &Table) -> Result<RecordSpec, Problem> {
    if let Some(mapping) = Mapping::of(spec)? {
        mapping.require_routed(&table.name)?;
        refuse_large_object(table, &mapping.router.payload)?;
        return require_suitable(table, &mapping).map(|()| spec.clone());
    }
    let names: Vec<&str> = table.streamed().map(|column| column.name.as_str()).collect();
    let unbound = Layout::resolve(spec, |name| names.contains(&name))?;
    let layout = unbound.clone().bound_to(table);
    let is_generated = |name: &str| table.column(name).is_some_and(|column| column.generated);
    if let Some((field, name)) = layout.columns().into_iter().find(|(_, name)| is_generated(name)) {
        let cause =
            format!("record.{field} needs {name:?}, and generated columns are not replicated");
        return Err(Problem::new(Reason::ColumnMissing, cause));
    }
    layout.require(&names)?;
    layout.refuse_lookalikes(|name| table.column(name).is_some())?;
    layout.require_types(|name| table.type_of(name))?;
    refuse_large_object(table, &layout.value_column)?;
    Ok(unbound.to_spec())
}

/// `spec` for logical messages. Any message may have any member, so all defaults are in force.
pub fn resolve_for_messages(spec: &RecordSpec) -> Result<RecordSpec, Problem> {
    Ok(match Mapping::of(spec)? {
        Some(_) => spec.clone(),
        None => Layout::resolve(spec, |_| true)?.to_spec(),
    })
}

/// What the key is made of, unless records have none.
pub fn key_parts(spec: &RecordSpec, table: &Table) -> Result<Option<Vec<Part>>, Problem> {
    Ok(match Mapping::of(spec)? {
        Some(mapping) => Some(vec![Part::Column(mapping.router.key)]),
        None => {
            Layout::resolve(spec, |_| false)?.bound_to(table).key.map(|key| key.parts().to_vec())
        }
    })
}

/// The columns of `table` that an event's id is made of.
pub fn id_columns<'t>(spec: &RecordSpec, table: &'t Table) -> Result<Vec<&'t Column>, Problem> {
    let places = Mapper::new(spec, &StreamColumn::all(table), Some(table))?.id_columns();
    Ok(places.into_iter().filter_map(|place| table.streamed().nth(place)).collect())
}

/// Where the default id of `table` is a number: what counts it up. Tables with different counters can repeat an id.
pub fn id_counter(spec: &RecordSpec, table: &Table) -> Option<String> {
    let id = table.column("id").filter(|_| spec.id.is_none() && spec.debezium.is_none())?;
    let sequence = id.declared.default.clone().filter(|default| default.contains("nextval("));
    let is_number = matches!(&*id.type_name, "int2" | "int4" | "int8" | "numeric");
    sequence.or_else(|| is_number.then(|| table.name.to_string()))
}

fn require_suitable(table: &Table, mapping: &Mapping) -> Result<(), Problem> {
    mapping.require(&table.streamed().map(|column| column.name.as_str()).collect::<Vec<_>>())?;
    mapping.require_types(|name| {
        // A table that is yet to be created has no types.
        let column = table.streamed().find(|it| it.name == name && !it.type_name.is_empty())?;
        Some(ColumnType::new(&column.type_name, column.modifier, &column.declared))
    })
}
