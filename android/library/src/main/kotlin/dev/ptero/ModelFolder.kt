package dev.ptero

import java.io.File
import java.io.FileOutputStream
import java.io.IOException
import java.io.RandomAccessFile
import java.nio.file.Files
import java.nio.file.StandardCopyOption
import java.security.MessageDigest
import java.util.concurrent.ConcurrentHashMap

/**
 * What a [RemoteModel] keeps on disk. The process may be killed at any moment, so each change is one rename or one removal.
 *
 * Files are named by their hashes, and never by what a catalog calls them.
 */
internal class ModelFolder(
    val path: File,
) {
    private val catalog = File(path, "catalog.json")

    /** The last catalog of which a file has passed. */
    var installed: String?
        get() = catalog.takeIf { it.isFile }?.readText()
        set(text) = if (text == null) delete(catalog) else writeWhole(catalog, text.toByteArray())

    /** Is there only after its hash has been checked. */
    fun whole(file: CatalogFile) = File(path, file.sha256 + if (file.isTwin) ".cpu.pte" else ".pte")

    fun partial(file: CatalogFile) = File(path, "${file.sha256}.partial")

    fun verdict(
        file: CatalogFile,
        runtime: String,
    ) = Verdict(File(path, "${file.sha256}.${shortHash(runtime)}"))

    /** Runs [work] while no other thread or process works here. [waiting] is called until then. */
    fun <T> exclusively(
        waiting: () -> Unit,
        work: () -> T,
    ): T {
        Files.createDirectories(path.toPath())
        // A process holds a file's lock as a whole, and loses it when any of its threads closes that file.
        val key = path.canonicalPath
        poll(waiting) { key.takeIf(inUse::add) }
        try {
            return RandomAccessFile(File(path, LOCK), "rw").use { lock ->
                poll(waiting) { lock.channel.tryLock() }
                work()
            }
        } finally {
            inUse.remove(key)
        }
    }

    /** Removes all that belongs to other files than these. */
    fun keepOnly(files: List<CatalogFile>) {
        val kept = files.map { it.sha256 } + LOCK + catalog.nameWithoutExtension
        remove { it.substringBefore('.') !in kept }
    }

    fun forgetFailures() = remove { it.endsWith(Verdict.FAILED) || it.endsWith(Verdict.LOADING) }

    private fun remove(isUnwanted: (String) -> Boolean) {
        path.listFiles { _, name -> isUnwanted(name) }?.forEach(::delete)
    }

    private fun poll(
        waiting: () -> Unit,
        attempt: () -> Any?,
    ) {
        while (attempt() == null) {
            waiting()
            Thread.sleep(POLL_MILLISECONDS)
        }
    }

    private companion object {
        const val LOCK = "lock"
        const val POLL_MILLISECONDS = 50L
        val inUse: MutableSet<String> = ConcurrentHashMap.newKeySet()
    }
}

/** What is known of one file on one runtime. */
internal class Verdict(
    stem: File,
) {
    private val passed = File("$stem.passed")
    private val failed = File("$stem$FAILED")
    private val loading = File("$stem$LOADING")

    val hasPassed: Boolean get() = passed.exists()

    /** Why the file is not to be tried again, if so. */
    val failure: String?
        get() =
            when {
                failed.exists() -> failed.readText()
                loading.exists() -> "was loading when the app died, so it is not tried again until forgetFailures() is called"
                else -> null
            }

    fun pass() = writeWhole(passed, ByteArray(0))

    fun fail(reason: String) = writeWhole(failed, reason.toByteArray())

    /** If the process dies within [work], that is a [failure] from then on. */
    fun <T> watching(work: () -> T): T {
        try {
            Files.createFile(loading.toPath())
        } catch (error: IOException) {
            // A full disk must not keep a model that is there from loading.
            Warnings.report("a crash in this load would not be remembered: $error")
        }
        try {
            return work()
        } finally {
            loading.delete()
        }
    }

    companion object {
        const val FAILED = ".failed"
        const val LOADING = ".loading"
    }
}

internal fun delete(file: File) {
    Files.deleteIfExists(file.toPath())
}

internal fun moveIntoPlace(
    from: File,
    to: File,
) {
    RandomAccessFile(from, "rw").use { it.fd.sync() }
    Files.move(from.toPath(), to.toPath(), StandardCopyOption.ATOMIC_MOVE)
}

private fun writeWhole(
    file: File,
    bytes: ByteArray,
) {
    val temporary = File("$file.temporary")
    FileOutputStream(temporary).use { it.write(bytes) }
    moveIntoPlace(temporary, file)
}

internal fun MessageDigest.hex(): String = digest().joinToString("") { "%02x".format(it) }

internal fun shortHash(text: String): String =
    MessageDigest
        .getInstance("SHA-256")
        .apply { update(text.toByteArray()) }
        .hex()
        .take(16)
