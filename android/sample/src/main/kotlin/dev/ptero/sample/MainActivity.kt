package dev.ptero.sample

import android.app.Application
import android.os.Bundle
import androidx.activity.ComponentActivity
import androidx.activity.compose.setContent
import androidx.activity.viewModels
import androidx.compose.foundation.layout.Column
import androidx.compose.foundation.layout.Row
import androidx.compose.foundation.layout.padding
import androidx.compose.foundation.layout.safeDrawingPadding
import androidx.compose.foundation.lazy.LazyColumn
import androidx.compose.foundation.lazy.items
import androidx.compose.material3.Button
import androidx.compose.material3.MaterialTheme
import androidx.compose.material3.Text
import androidx.compose.material3.TextField
import androidx.compose.runtime.Composable
import androidx.compose.runtime.collectAsState
import androidx.compose.runtime.getValue
import androidx.compose.runtime.mutableStateOf
import androidx.compose.runtime.saveable.rememberSaveable
import androidx.compose.runtime.setValue
import androidx.compose.ui.Modifier
import androidx.compose.ui.unit.dp
import androidx.lifecycle.AndroidViewModel
import androidx.lifecycle.viewModelScope
import java.io.File

/** Keeps the model loaded while the screen turns. */
class ChatViewModel(
    application: Application,
) : AndroidViewModel(application) {
    val session = ChatSession(File(application.getExternalFilesDir(null), "model.pte"), viewModelScope)
}

class MainActivity : ComponentActivity() {
    private val viewModel: ChatViewModel by viewModels()

    override fun onCreate(savedInstanceState: Bundle?) {
        super.onCreate(savedInstanceState)
        setContent { MaterialTheme { ChatScreen(viewModel.session) } }
    }
}

@Composable
fun ChatScreen(session: ChatSession) {
    val screen by session.screen.collectAsState()
    var draft by rememberSaveable { mutableStateOf("") }
    Column(Modifier.safeDrawingPadding().padding(16.dp)) {
        Text(screen.status, style = MaterialTheme.typography.labelSmall)
        LazyColumn(Modifier.weight(1f), reverseLayout = true) {
            items(screen.lines.asReversed()) { Text(it, Modifier.padding(vertical = 8.dp)) }
        }
        Row {
            TextField(draft, { draft = it }, Modifier.weight(1f))
            if (screen.canSend) {
                Button({ session.send(draft).also { draft = "" } }, enabled = draft.isNotBlank()) { Text("Send") }
            } else {
                Button(session::stop) { Text("Stop") }
            }
        }
    }
}
