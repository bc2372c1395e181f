package dev.ptero

/** A failure of ptero. The message names the cause and the fix. */
public open class PteroException(
    message: String,
) : RuntimeException(message) {
    /** What to do about it, if anything is known to help. The message ends with it. */
    public var fix: String? = null
        internal set
}

/** The file is missing or damaged, holds another kind of model, or lacks what the call needs. */
public class ModelFileException(
    message: String,
) : PteroException(message)

/** The file cannot run here: it is for another chip, or the NPU or its libraries are not to be had. */
public class UnsupportedDeviceException(
    message: String,
) : PteroException(message)

/** The prompt does not fit the context, even without the earlier turns, or a text to embed is too long. */
public class ContextExceededException(
    message: String,
) : PteroException(message)

/** An option or an argument cannot be used. */
public class InvalidOptionException(
    message: String,
) : PteroException(message)

/** A JSON schema or a regular expression is wrong, or cannot be enforced. */
public class SchemaException(
    message: String,
) : PteroException(message)

/** A state cannot be written, or is damaged. */
public class SavedStateException(
    message: String,
) : PteroException(message)

/** A catalog or one of its files cannot be fetched, or is not what the catalog says. */
public class DownloadException(
    cause: String,
    fix: String,
) : PteroException("$cause; $fix") {
    init {
        this.fix = fix
    }
}

/** The phone has no room for a file, or cannot write it. */
public class StorageException(
    cause: String,
) : PteroException("$cause; $FREE_SPACE") {
    init {
        fix = FREE_SPACE
    }
}

private const val FREE_SPACE = "free some space, and try again"

/** A model or a conversation was used after `close`. */
public class ClosedException(
    message: String,
) : IllegalStateException(message)
