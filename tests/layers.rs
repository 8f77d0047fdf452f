//! Each module of the crate imports only from those that are declared before it.

use std::fs;
use std::path::{Path, PathBuf};

/// Without the files of tests.
fn sources(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        _ if path.ends_with("connect/recording.rs") => Vec::new(),
        _ if path
            .file_stem()
            .unwrap()
            .to_str()
            .unwrap()
            .ends_with("tests") =>
        {
            Vec::new()
        }
        Ok(entries) => entries
            .flat_map(|entry| sources(&entry.unwrap().path()))
            .collect(),
        Err(_) => vec![path.with_extension("rs")],
    }
}

#[test]
fn layers_import_one_way() {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let root = fs::read_to_string(source.join("lib.rs")).unwrap();
    let declarations = root.split("#[cfg(test)]").next().unwrap().lines();
    let layers = Vec::from_iter(declarations.filter_map(|line| {
        line.trim_start_matches("pub ")
            .strip_prefix("mod ")?
            .strip_suffix(';')
    }));
    assert!(layers.len() > 10, "{layers:?}");
    for (index, layer) in layers.iter().enumerate() {
        for file in sources(&source.join(layer))
            .into_iter()
            .filter(|file| file.exists())
        {
            let text = fs::read_to_string(&file).unwrap();
            let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
            let later = layers[index + 1..]
                .iter()
                .find(|later| code.contains(&format!("crate::{later}::")));
            assert_eq!(later, None, "{}", file.display());
        }
    }
}
