mod crashes;
mod folder;
mod table;
