// What the docs' Kotlin snippets take for granted. An app has `filesDir` and `Log` from Android.
@file:Suppress("ktlint:standard:no-wildcard-imports")

package docs

import dev.ptero.*
import kotlinx.coroutines.*
import java.io.File

val filesDir = File(".")
val noBackupFilesDir = File("no_backup")
val npuFile = File("model.pte")
val twinFile = File("model.cpu.pte")
val catalogUrl = CatalogServer().apply { publish(null, twinFile.readBytes()) }.url
val model = Model.load(twinFile)
val chat = model.conversation("Be brief.")
val schemaOfItsArguments = """{"type": "object", "properties": {"city": {"type": "string"}}}"""

object Log {
    fun i(
        tag: String,
        text: String,
    ) = println("$tag: $text")
}

fun show(text: String) = print(text)

fun weather(arguments: Map<String, Any?>) = "Rain for $arguments"

fun main(): Unit =
    runBlocking {
        // SNIPPETS
    }
