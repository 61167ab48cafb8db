//! The Lua scripts, each put together from the parts that it needs.

use std::sync::LazyLock;

use redis::{Script, ScriptInvocation};
use serde_json::Value;

macro_rules! scripts {
    ($($name:ident: $flags:literal $($part:literal)*;)*) => {$(
        pub static $name: LazyLock<Script> = LazyLock::new(|| {
            Script::new(concat!("#!lua flags=", $flags, "\n", $(include_str!(concat!("lua/", $part, ".lua"))),*))
        });
    )*};
}

// Only publishing stops when Redis is out of memory: delivering and trimming are what make room.
scripts! {
    OWNERS: "allow-oom" "owners";
    CATALOG: "allow-oom" "catalog";
    CONTINUITY: "allow-oom" "continuity";
    PUBLISH: "" "streams" "naming" "publish";
    CREATE: "allow-oom" "streams" "naming" "create";
    MEASURE: "no-writes" "streams" "measure";
    BROWSE: "allow-oom" "streams" "naming" "browse";
    ENTRY: "allow-oom" "streams" "naming" "entry";
    TRIM: "allow-oom" "streams" "naming" "replaced" "trim";
    DELETE: "allow-oom" "streams" "replaced" "delete";
    MARK_AFFECTED: "allow-oom" "streams" "mark_affected";
    CREATE_SUBSCRIPTION: "allow-oom" "streams" "naming" "replaced" "progress" "create_subscription";
    DELETE_SUBSCRIPTION: "allow-oom" "streams" "naming" "replaced" "progress" "delete_subscription";
    EXCHANGE: "allow-oom" "streams" "naming" "replaced" "progress" "copies" "exchange";
    SEEK: "allow-oom" "streams" "naming" "replaced" "progress" "copies" "seek";
    REPAIR: "allow-oom" "streams" "naming" "replaced" "progress" "copies" "repair";
    FINISHED: "no-writes" "streams" "naming" "replaced" "progress" "copies" "finished";
    LETTERS: "no-writes" "streams" "naming" "replaced" "progress" "copies" "letters";
    FIND: "no-writes" "streams" "naming" "replaced" "progress" "copies" "find";
}

/// A call whose first argument is `request`.
pub fn call(script: &'static Script, keys: &[String], mut request: Value) -> ScriptInvocation<'static> {
    drop_nulls(&mut request);
    let mut call = script.prepare_invoke();
    call.key(keys).arg(request.to_string());
    call
}

/// To Lua, a JSON null is true; a field that is left out is nil.
fn drop_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(drop_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}
